"""Reading. A name is looked up to get a version, and every byte of a version comes from `read_ranges`.

lookup        from a name to its current version; `cat` and direct reads
hits          small objects that the disk cache serves with no request
versions      one version and its blocks in RAM; extents, and how they merge into requests
ranges        `read_ranges`: RAM, then disk, then the store
disk          downloads that pass through the disk cache, and are shared between processes
streams       objects that can only be read in order
verification  a version's checksum, and the verdict on it
checker       adding up what readers were given, until there can be a verdict
sealing       checking a version that has become whole on disk, whoever brought the pieces
doubt         marking cached bytes that do not match an ETag which may be their MD5
coverage      what verification remembers of earlier reads
readahead     predicting a file's next reads, and fetching them in the background
parquet       where a Parquet file's column chunks lie
plans         which of those chunks a call of pyarrow's has asked for
scan          which of them a reader will want next
columns       reading just those chunks, without the rest of their blocks
file          files open for reading
"""
