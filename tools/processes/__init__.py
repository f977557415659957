"""Trials of forks, Ctrl-C, nested bulk calls and leaks, each in a process of its own. See `__main__`."""
