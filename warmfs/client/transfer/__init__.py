"""Transfers of many files.

plan         where each source goes, as a list of steps, and progress through that list
commits      their order: a folder's manifest or index goes last
copy         taking the steps: copies and moves between stores, downloads and uploads
relay        one object through this process, between stores
download     one object into one local file
sync         copying a tree of any size: all of it or what differs, and deleting what is extra
compare      whether a target holds the bytes of its source
destination  which listed names a folder can safely take
prefetch     bringing files into the cache
local_paths  real files and folders in the disk cache, for libraries that need a path
"""
