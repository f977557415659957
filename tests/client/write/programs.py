"""What the scripts of `run_program` start with."""

PRELUDE = """
import atexit, multiprocessing, os, signal, sys, threading, warmfs

def begin(name):
    file = warmfs.open(f"{sys.argv[1]}/{name}", "w", compression="infer")
    file.write("ha")
    return file

def terminate():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.raise_signal(signal.SIGTERM)

def work(ending, prefix=""):
    global kept
    kept, local, packed = begin(f"{prefix}global"), begin(f"{prefix}local"), begin(f"{prefix}packed.gz")
    try:
        exec(ending)
    finally:
        saved = begin(f"{prefix}saved")
"""
# fsspec imports warmfs as the first file is opened.
LATE_PRELUDE = PRELUDE.replace(", warmfs", ", fsspec").replace("warmfs.", "fsspec.filesystem('warmfile').")
NAMES = ["global", "local", "packed.gz"]
