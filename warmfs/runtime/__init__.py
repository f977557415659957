"""What everything that waits for a store runs on. It knows nothing of files, HTTP or clouds.

loop            a small event loop for each thread, and `run`, which drives a coroutine on it
aio             the same coroutines under asyncio
background      the threads for work that goes on between the user's calls
parallel        many things at once inside one call, as coroutines or on threads
slots           the limit on requests in flight
cancellation    how a call stops the work that it has handed out
signals         whether a call comes from a signal handler that has interrupted warmfs
forks           resetting locks and threads in a forked child
propagation/    where an exception is on its way to, across threads, tasks and exits
imports         acting when the program imports a library
interpreter     guards against what Python 3.14 and its free-threaded build do differently
buffers         memory for bytes in transit
syncing         `fsync` for many small files at once
hashing         CRCs and MD5
stats           the counters behind `stats()`
shared_rows     memory in which forked workers report to their parent
native_threads  waiting at exit for the threads of C++ libraries such as pyarrow
"""
