"""A state maps each object's name to its bytes. A name that ends in a slash is a directory's marker."""


def files_in(state):
    return {name: data for name, data in state.items() if not name.endswith("/")}


def markers_in(state):
    return {name for name in state if name.endswith("/")}


def directories_in(state):
    return {name[:at] for name in state for at, letter in enumerate(name) if letter == "/"}


def empty_markers_in(state):
    occupied = directories_in(files_in(state))
    return {name for name in markers_in(state) if name[:-1] not in occupied}


def without(state, names):
    return {name: data for name, data in state.items() if name not in names}
