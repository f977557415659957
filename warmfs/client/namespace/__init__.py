"""Files and directories over a store's flat names.

tree         stat and listings, through the metadata cache
walk         a directory at a time, as `os.walk`
siblings     listing many small directories with few requests
offline      the stats and listings that `prefetch` saves on disk for later processes
scan         listing very many files in parallel, a page at a time
glob         patterns, and what the paths given to a bulk call stand for
directories  making directories, and removing them and files
inventory    a whole tree in flat memory, and the filters of the command
"""
