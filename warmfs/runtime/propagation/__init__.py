"""Where an exception is on its way to, which Python tells no `close`. It knows nothing of files or stores.

frames          what a frame's bytecode shows: which handlers it is in, and how it has ended
handling        which exceptions a stack has caught, and which it only cleans up after
tasks           which asyncio task a call is made for, and how it has ended
causes          which clean-up has handed a job, a thread or a task its work
handovers       the wrappers that note that, on the standard library's pools, threads and loops
queues          the same for a sentinel or a file on a queue
feeders         whether the code that put a sentinel has died
reach           which objects a worker's code uses, and so whether it can check on its feeder
endings         how a program or a thread has ended
exits           the status with which a program exits
inferred_exits  the same on Python 3.11
replay          the value that an expression had in an ended frame, for that inference
"""
