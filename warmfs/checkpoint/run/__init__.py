"""The folder of a run, and which steps stay in it.

folder     `Run`, which lists the folder and finds a step
names      the names of steps, shards, attempts and notices
survey     what the folders of many steps hold, in few requests
retention  which steps are kept, and clearing what dead savers left
"""
