"""The `warmfs` command. `main`, `flags` and `output` do not load fsspec, so `--help` answers at once.

main         the entry point, the commands with their flags, and the exit status
flags        the flags that several commands share
arguments    `-o` options, and the way from a URL to its client and back
files        `ls`, `du`, `stat`, `cat`, `mb`, `sign` and `prefetch`
copying      `cp`, `mv` and `sync`
removing     `rm`
cache        `cache info`, `prune` and `clear`
checkpoints  `checkpoint list`, `show`, `verify` and `prune`
doctor       `doctor`
output       lines, tables, JSON, errors and the progress bar
"""
