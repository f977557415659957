"""Writing. An object appears whole when it is committed, or not at all.

file          `Writer`, the open file, which decides between commit and discard
upload        one object on its way to the store: `put` for bytes at hand, `ObjectUpload` for a stream
append        where an append gets the old bytes from
multipart     sending a large object as parallel parts, in bounded memory
transactions  blocks whose writes are committed together at the end
unwinding     whether an exception is on its way past a file, which must then be discarded
handling      which exceptions a stack has caught, and which it only cleans up after
causes        which clean-up has handed a job, a thread or a task its work
handovers     the wrappers that note that, on the standard library's pools, threads and loops
queues        the same for a sentinel or a file on a queue
feeders       whether the code that put a sentinel has died
unclosed      finishing files that are never closed
endings       how a program or a raw thread has ended
tasks         which asyncio task a call is made for, and how it has ended
frames        reading the interpreter's stack, for those from `unwinding` on
"""
