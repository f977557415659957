"""What each entry of `DIFFERENCES` excuses. Most also pin what warmfs must have done."""

import posixpath
import re

from fsspec.utils import glob_translate

from integration.peers.calls import MUTATING
from integration.peers.differences import DIFFERENCES
from integration.peers.states import directories_in, empty_markers_in, files_in, markers_in, without

# Each takes a case, and gives it back with its own difference taken out, since a call can show several.
TOLERANCES = {}
_PEERS = {difference.id: difference.peers for difference in DIFFERENCES}


def reconcile(case):
    """The ids of the differences that the case shows, and whether they account for all that differs."""
    shown = []
    for name, remove in TOLERANCES.items():
        if case.here != case.there and case.peer in _PEERS[name] and (rest := remove(case)) != case:
            shown.append(name)
            case = rest
    return shown, case.here == case.there


def _removes(name, *methods):
    def register(remove):
        TOLERANCES[name] = lambda case: remove(case) if case.call.method in methods else case
        return remove

    return register


def _explains(name, *methods):
    def register(holds):
        def remove(case):
            if not holds(case):
                return case
            is_mutating = case.call.method in MUTATING
            return case._replace(there=case.here) if is_mutating else _peer_result(case, case.here.result)

        _removes(name, *methods)(remove)
        return holds

    return register


def _peer_result(case, result):
    return case._replace(there=case.there._replace(result=result))


def _without_markers(case, markers):
    return case._replace(here=case.here._replace(state=without(case.here.state, markers)))


def _failed(outcome):
    return isinstance(outcome.result, type)


def _error(outcome):
    """By name, as the peers' own classes are not imported here."""
    return outcome.result.__name__ if _failed(outcome) else None


def _untouched(case, outcome):
    return outcome.state == files_in(case.before)


def _refused(case, error):
    return case.here.result is error and _untouched(case, case.here)


def _only_results(case, here, *there):
    """Neither changed anything; warmfs gave `here`, and the peer one of `there`."""
    return _refused(case, here) and _untouched(case, case.there) and case.there.result in there


def _name(case):
    return case.call.sources[0].rstrip("/")


def _is_directory(case):
    return _name(case) in directories_in(case.before)


def _is_inside(name, directory):
    return name.startswith(directory.rstrip("/") + "/")


def _matching_files(case):
    pattern = re.compile(glob_translate(case.call.sources[0]))
    return {name: data for name, data in files_in(case.before).items() if pattern.match(name)}


def _matches_directory(case):
    pattern = re.compile(glob_translate(case.call.sources[0]))
    return any(pattern.match(name) or pattern.match(name + "/") for name in directories_in(case.before))


def _landings(case):
    """Where each file of a call that names files, or a pattern for them, goes."""
    target = case.call.paths[1]
    sources = _matching_files(case) if "*" in _name(case) else case.call.sources
    return {name: target + posixpath.basename(name) if target.endswith("/") else target for name in sources}


def _transferred(case, landings):
    files = files_in(case.before)
    kept = without(files, landings) if case.call.method == "mv" else files
    return (None, kept | {target: files[source] for source, target in landings.items()})


@_removes("directory-markers", "mkdir", "makedirs", "put", "cp", "mv")
def _directory_markers(case):
    call, new = case.call, markers_in(case.here.state) - markers_in(case.before)
    if call.method in ("mkdir", "makedirs"):
        return _without_markers(case, new & {_name(case) + "/"})
    if not call.options.get("recursive"):
        return case
    occupied = new - empty_markers_in(case.here.state)
    return _without_markers(case, {name for name in occupied if _is_inside(name, call.paths[-1])})


@_removes("marker-outlives-files", "rm", "rm_file", "mv")
def _marker_outlives_files(case):
    old = markers_in(case.before)
    if case.call.options.get("recursive"):
        old = {name for name in old if not _is_inside(name, _name(case))}
    return _without_markers(case, old)


@_removes("marker-in-listing", "ls")
def _marker_in_listing(case):
    if _name(case) + "/" not in case.before or _failed(case.there) or case.call.options["detail"]:
        return case
    return _peer_result(case, [name for name in case.there.result if name.rstrip("/") != _name(case)])


@_explains("mkdir-existing", "mkdir", "makedirs")
def _mkdir_existing(case):
    insists = not case.call.options.get("exist_ok")
    return insists and _is_directory(case) and _only_results(case, FileExistsError, None)


@_explains("rmdir-not-empty", "rmdir")
def _rmdir_not_empty(case):
    return _is_directory(case) and _only_results(case, OSError, None, FileExistsError)


@_explains("rmdir-missing", "rmdir")
def _rmdir_missing(case):
    return not _is_directory(case) and _only_results(case, FileNotFoundError, None)


@_explains("read-directory", "cat", "read")
def _read_directory(case):
    empty = [[b"", 0]], [["", None]]
    return _is_directory(case) and _only_results(
        case, IsADirectoryError, FileNotFoundError, TypeError, *empty
    )


@_explains("pattern-ending-in-star", "cat", "get", "cp", "mv", "rm")
def _pattern_ending_in_star(case):
    if not _name(case).endswith("*") or case.there != (FileNotFoundError, files_in(case.before)):
        return False
    matching = _matching_files(case)
    match case.call.method:
        case "cat":
            return case.here.result == matching
        case "get":
            return not _failed(case.here) and {*matching.values()} <= {*case.here.result.values()}
        case "rm":
            return case.here == (None, without(files_in(case.before), matching))
    return case.here == _transferred(case, _landings(case))


@_explains("cat-pattern-with-directories", "cat")
def _cat_pattern_with_directories(case):
    return (
        _matches_directory(case)
        and case.there.result is FileNotFoundError
        and case.here.result == _matching_files(case)
    )


@_explains("negative-range", "cat_file")
def _negative_range(case):
    start, end = case.call.options["start"], case.call.options["end"]
    data = case.before.get(_name(case))
    expected = FileNotFoundError if data is None else data[start:end]
    return min(start or 0, end or 0) < 0 and case.here.result == expected


@_removes("range-without-bytes", "cat_file", "cat_ranges")
def _range_without_bytes(case):
    def mended(name, start, end, result):
        data = case.before.get(name)
        is_empty = data is not None and not data[start:end]
        return b"" if is_empty and (isinstance(result, type) or result == data) else result

    options, result = case.call.options, case.there.result
    if case.call.method == "cat_file":
        return _peer_result(case, mended(_name(case), options["start"], options["end"], result))
    if _failed(case.there):
        return case
    return _peer_result(case, [*map(mended, case.call.sources, options["starts"], options["ends"], result)])


@_removes("readlines-at-end", "read")
def _readlines_at_end(case):
    if _failed(case.there):
        return case
    return _peer_result(case, [[[] if read == [b""] else read, at] for read, at in case.there.result])


def _written(case):
    return b"".join(each.encode() if isinstance(each, str) else each for each in case.call.options["chunks"])


def _holding(case, data):
    return (None, files_in(case.before) | {_name(case): data})


def _appended(case):
    old = case.before.get(_name(case))
    is_append = "a" in case.call.options["mode"] and old is not None
    return is_append and case.here == _holding(case, old + _written(case))


@_explains("append-replaces", "write")
def _append_replaces(case):
    return _appended(case) and case.there == _holding(case, _written(case))


@_explains("append-to-block-blob", "write")
def _append_to_block_blob(case):
    return _appended(case) and _error(case.there) == "ResourceExistsError" and _untouched(case, case.there)


@_explains("replace-append-blob", "write")
def _replace_append_blob(case):
    return (
        "w" in case.call.options["mode"]
        and _name(case) in case.before
        and case.here == _holding(case, _written(case))
        and case.there == (FileExistsError, files_in(case.before))
    )


@_explains("exclusive-existing", "write")
def _exclusive_existing(case):
    there = (OSError, files_in(case.before)) if _written(case) else _holding(case, b"")
    is_exclusive = "x" in case.call.options["mode"] and _name(case) in case.before
    return is_exclusive and _refused(case, FileExistsError) and case.there == there


@_explains("touch-existing", "touch")
def _touch_existing(case):
    keeps = not case.call.options["truncate"] and _name(case) in case.before
    return keeps and _only_results(case, None, ValueError, NotImplementedError)


def _missing(case):
    existing = {*case.before, *directories_in(case.before)}
    return [name for name in case.call.sources if "*" not in name and name.rstrip("/") not in existing]


@_explains("rm-missing", "rm", "rm_file")
def _rm_missing(case):
    return _missing(case) == case.call.sources and _only_results(case, FileNotFoundError, None)


@_explains("walk-missing", "walk")
def _walk_missing(case):
    return _missing(case) and case.here.result == [] and case.there.result == [[_name(case), [], []]]


@_explains("empty-range-of-missing", "cat_file")
def _empty_range_of_missing(case):
    start, end = case.call.options["start"], case.call.options["end"]
    is_empty = end is not None and (end == 0 or end <= (start or 0))
    return is_empty and _missing(case) and _only_results(case, FileNotFoundError, b"")


@_explains("mv-missing-onto-itself", "mv")
def _mv_missing_onto_itself(case):
    source, target = case.call.paths
    return source == target and _missing(case) and _only_results(case, FileNotFoundError, None)


@_explains("rm-directory", "rm")
def _rm_directory(case):
    is_plain = _is_directory(case) and not case.call.options.get("recursive")
    return is_plain and _only_results(case, IsADirectoryError, None, FileNotFoundError)


@_explains("rm-pattern-of-directories", "rm")
def _rm_pattern_of_directories(case):
    has_no_files = _matches_directory(case) and not _matching_files(case)
    return has_no_files and _only_results(case, None, FileNotFoundError)


@_explains("list-with-missing", "rm", "cp", "mv", "get")
def _list_with_missing(case):
    return 0 < len(_missing(case)) < len(case.call.sources) and _refused(case, FileNotFoundError)


@_explains("colliding-targets", "cp", "mv", "get")
def _colliding_targets(case):
    sources = case.call.sources
    return len({*map(posixpath.basename, sources)}) < len(sources) and _refused(case, ValueError)


@_explains("onto-itself", "cp", "mv")
def _onto_itself(case):
    if _is_directory(case) or _missing(case):
        return False
    landings = _landings(case)
    return any(source == target for source, target in landings.items()) and (
        case.here == _transferred(case, landings)
    )


@_explains("mv-tree", "mv")
def _mv_tree(case):
    source = {name: data for name, data in files_in(case.before).items() if _is_inside(name, _name(case))}
    return (
        _is_directory(case)
        and case.there.result is FileNotFoundError
        and source.items() <= case.there.state.items()
        and case.here == (None, without(case.there.state, source))
    )


def _rewritten(value, rewrite):
    match value:
        case dict():
            return {key: _rewritten(item, rewrite) for key, item in value.items()}
        case list():
            return [_rewritten(item, rewrite) for item in value]
    return rewrite(value)


@_removes("directory-size", "info", "size", "ls")
def _directory_size(case):
    def with_size(info):
        return (
            (info[0], "directory", 0) if isinstance(info, tuple) and info[1:] == ("directory", None) else info
        )

    if case.call.method == "size":
        return _peer_result(case, 0) if case.there.result is None and _is_directory(case) else case
    return _peer_result(case, _rewritten(case.there.result, with_size))


@_removes("trailing-slash-kept", "info", "walk")
def _trailing_slash_kept(case):
    def without_slash(value):
        if isinstance(value, tuple):
            return tuple(map(without_slash, value))
        return _name(case) if value == case.call.paths[0] else value

    return _peer_result(case, _rewritten(case.there.result, without_slash))


def _keeping(names, keep):
    if isinstance(names, dict):
        return {name: info for name, info in names.items() if keep(name)}
    return [*filter(keep, names)] if isinstance(names, list) else names


@_removes("find-maxdepth", "find")
def _find_maxdepth(case):
    if (depth := case.call.options.get("maxdepth")) is None:
        return case
    slashes = depth + (_name(case).count("/") if _name(case) else -1)
    return _peer_result(case, _keeping(case.there.result, lambda name: name.count("/") <= slashes))


@_explains("find-file-detail", "find")
def _find_file_detail(case):
    name = _name(case)
    return (
        name in case.before
        and case.there.result == [name]
        and case.here.result == {name: (name, "file", len(case.before[name]))}
    )


@_removes("top-directory-omitted", "find", "glob")
def _top_directory_omitted(case):
    top = _name(case).removesuffix("/**")
    wants_top = case.call.options.get("withdirs") or top != _name(case)
    if not wants_top or top not in {"", *directories_in(case.before)}:
        return case
    return case._replace(here=case.here._replace(result=_keeping(case.here.result, top.__ne__)))
