"""Writing. An object appears whole when it is committed, or not at all.

file          `Writer`, the open file, which decides between commit and discard
upload        one object on its way to the store: `put` for bytes at hand, `ObjectUpload` for a stream
direct        writes that need no buffer: one request, or a checkpoint's segments
verifier      checking the old bytes that a copy or an append has to download
append        where an append gets the old bytes from
multipart     sending a large object as parallel parts, in bounded memory
transactions  blocks whose writes are committed together at the end
unwinding     whether an exception is on its way past a file, which must then be discarded
unclosed      finishing files that are never closed
"""
