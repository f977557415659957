"""From a user's state to a tree of JSON nodes and a list of tensors, and back.

encoder       taking a state apart, and finding what `only` names in a stored one
tree          the nodes in which a manifest holds a state
limits        the limits on a manifest, which are counted before it is parsed
codecs        taking apart and rebuilding objects of the user's classes, and `register_type`
standard      the fixed table of classes that need no help from the user
template      what `into` or `like` holds, and whether it fits a stored state
decoder       the walk that rebuilds a stored state beside a template
destinations  the memory, type and device that each stored array gets
"""
