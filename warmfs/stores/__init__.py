"""Storage services behind one small interface.

- `base`: `Store`, its optional capabilities, and the types that they use. Start here.
- `blocking`: makes a `Store` of a class with plain, blocking methods.
- `uploads`, `checksums`, `credentials`: what several stores need for uploading, verifying and signing in.
- `memory`, `local`: objects in this process's memory, and local files.
- `wrapped`, `inner`: any other fsspec filesystem as a store, and what it takes to call one safely.
- `buckets`, `labels`: what the three clouds have in common, and what a copy between them passes on.
- `write_ids`: how they recognise a write whose reply was lost.
- `s3`, `gcs`, `azure`, `web`: the services that are reached over HTTP, through `rest`.
"""
