"""Where warmfs does not do as s3fs, gcsfs or adlfs does. This module imports none of them."""

from typing import NamedTuple


class Difference(NamedTuple):
    id: str
    peers: tuple[str, ...]
    call: str
    there: str
    here: str


_ALL = ("s3fs", "gcsfs", "adlfs")

DIFFERENCES: list[Difference] = [
    Difference(*row)
    for row in [
        (
            "directory-markers",
            _ALL,
            "`mkdir`, `makedirs`, recursive `put`",
            "Store nothing for a directory",
            "Write a marker, which `cp` and `mv` carry along",
        ),
        (
            "marker-outlives-files",
            _ALL,
            "Removing or moving the last file of a directory that `mkdir` or `put` made",
            "The directory is gone",
            "It stays until it is removed",
        ),
        (
            "marker-in-listing",
            ("s3fs", "gcsfs"),
            "`ls` of a directory with a marker",
            "Lists the marker too",
            "Lists only what is inside",
        ),
        (
            "mkdir-existing",
            _ALL,
            "`mkdir` or `makedirs` of an existing directory, without `exist_ok`",
            "Does nothing",
            "`FileExistsError`",
        ),
        (
            "rmdir-not-empty",
            _ALL,
            "`rmdir` of a directory with files",
            "Does nothing; s3fs raises `FileExistsError`",
            "`OSError` with `ENOTEMPTY`",
        ),
        (
            "rmdir-missing",
            ("gcsfs", "adlfs"),
            "`rmdir` of a missing directory",
            "Does nothing",
            "`FileNotFoundError`",
        ),
        (
            "read-directory",
            _ALL,
            "`open` or `cat` of a directory",
            "An empty file, `FileNotFoundError` or `TypeError`",
            "`IsADirectoryError`",
        ),
        (
            "cat-pattern-with-directories",
            _ALL,
            "`cat` of a pattern that matches a directory",
            "`FileNotFoundError`",
            "The files that match",
        ),
        (
            "range-without-bytes",
            _ALL,
            "`cat_file` or `cat_ranges` of a range with no bytes in it",
            "An error, or the whole file",
            '`b""`',
        ),
        (
            "negative-range",
            ("adlfs",),
            "`cat_file` with a negative `start` or `end`",
            "An error, or other bytes",
            "Counts from the end",
        ),
        ("readlines-at-end", _ALL, "`readlines` at the end of a binary file", '`[b""]`', "`[]`"),
        (
            "append-replaces",
            ("gcsfs",),
            "Mode `a` on an existing file",
            "Warns, and replaces the file",
            "Appends",
        ),
        (
            "append-to-block-blob",
            ("adlfs",),
            "Mode `a` on a file written in another mode",
            "`ResourceExistsError`",
            "Appends",
        ),
        (
            "exclusive-existing",
            ("s3fs",),
            "Mode `x` on an existing file",
            "A plain `OSError`, or empties the file if nothing is written",
            "`FileExistsError`",
        ),
        (
            "touch-existing",
            _ALL,
            "`touch(truncate=False)` of an existing file",
            "`ValueError` or `NotImplementedError`",
            "Does nothing",
        ),
        (
            "rm-missing",
            ("s3fs",),
            "`rm` or `rm_file` of a missing file",
            "Does nothing",
            "`FileNotFoundError`",
        ),
        (
            "rm-directory",
            _ALL,
            "`rm` of a directory without `recursive`",
            "Does nothing; gcsfs raises `FileNotFoundError`",
            "`IsADirectoryError`",
        ),
        (
            "rm-pattern-of-directories",
            ("gcsfs",),
            "`rm` of a pattern that matches only directories, without `recursive`",
            "`FileNotFoundError`",
            "Does nothing",
        ),
        (
            "list-with-missing",
            _ALL,
            "`rm`, `cp`, `mv` or `get` of a list with a missing name",
            "Acts on the others, and may not raise",
            "`FileNotFoundError`, and nothing changes",
        ),
        (
            "colliding-targets",
            _ALL,
            "`cp`, `mv` or `get` of two files to one name",
            "One of them is lost",
            "`ValueError`, and nothing changes",
        ),
        (
            "onto-itself",
            _ALL,
            "`cp` or `mv` of a file to where it is",
            "s3fs raises `OSError`; `mv` in the others deletes the file",
            "The file stays",
        ),
        (
            "mv-tree",
            ("s3fs", "adlfs"),
            "`mv` of a directory",
            "Copies, raises `FileNotFoundError`, and keeps the source",
            "Moves it",
        ),
        (
            "pattern-ending-in-star",
            ("adlfs",),
            "`cat`, `get`, `cp`, `mv` or `rm` of a pattern that ends in `*`",
            "`FileNotFoundError`",
            "Acts on what matches",
        ),
        ("directory-size", ("adlfs",), "The size of a directory", "`None`", "0"),
        (
            "trailing-slash-kept",
            ("gcsfs", "adlfs"),
            '`info("dir/")`, `walk("dir/")`',
            "May keep the slash in the name",
            "Drops it",
        ),
        ("find-maxdepth", ("adlfs",), "`find(maxdepth=...)`", "Ignores the limit", "Obeys it"),
        (
            "find-file-detail",
            ("adlfs",),
            "`find(detail=True)` of a file",
            "A list with its name",
            "A dict with its `info`",
        ),
        (
            "top-directory-omitted",
            ("adlfs",),
            '`find("dir", withdirs=True)`, `glob("dir/**")`',
            "Leave out `dir` itself",
            "Include it",
        ),
        (
            "walk-missing",
            ("s3fs", "gcsfs"),
            "`walk` of a missing directory",
            "Yields it, empty",
            "Yields nothing",
        ),
        (
            "empty-range-of-missing",
            ("gcsfs",),
            "`cat_file` of a missing file, with `end` at or before `start`",
            '`b""`',
            "`FileNotFoundError`",
        ),
        (
            "mv-missing-onto-itself",
            _ALL,
            "`mv` of a missing file to its own name",
            "Does nothing",
            "`FileNotFoundError`",
        ),
        (
            "replace-append-blob",
            ("adlfs",),
            "Mode `w` on a file that the same library created in mode `a`",
            "`FileExistsError`",
            "Replaces it",
        ),
    ]
]
