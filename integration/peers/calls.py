"""Calls that any fsspec filesystem can be asked to make, with results that do not depend on where."""

import io
import tempfile
from dataclasses import dataclass
from pathlib import Path

LOCAL_TREE = {"up.txt": b"up\n", "tree/one+1.txt": b"one", "tree/in ner/two.bin": b"", "tree/ü.txt": b"u"}
MUTATING = ("pipe", "write", "touch", "mkdir", "makedirs", "rmdir", "rm", "rm_file", "cp", "mv", "put")


@dataclass(init=False)
class Call:
    """Each of `paths` is a name or a list of names, relative to the directory in which the call is made."""

    method: str
    paths: tuple
    options: dict

    def __init__(self, method, *paths, **options):
        self.method, self.paths, self.options = method, paths, options

    @property
    def sources(self):
        return self.paths[0] if isinstance(self.paths[0], list) else [self.paths[0]]

    def make(self, fs, root):
        """The result, or the class of the exception."""
        paths = [
            [f"{root}/{name}" for name in path] if isinstance(path, list) else f"{root}/{path}"
            for path in self.paths
        ]
        try:
            if self.method in _COMPOUND:
                result = _COMPOUND[self.method](fs, *paths, **self.options)
            else:
                result = getattr(fs, self.method)(*paths, **self.options)
            return None if self.method in MUTATING else _normalised(result, root)
        except Exception as error:
            return type(error)


def _write(fs, path, mode, chunks):
    with fs.open(path, mode) as file:
        for chunk in chunks:
            file.write(chunk)


def _read(fs, path, mode="rb", steps=(("read",),)):
    with fs.open(path, mode) as file:
        return [(getattr(file, step)(*arguments), _position(file)) for step, *arguments in steps]


def _position(file):
    return None if isinstance(file, io.TextIOBase) else file.tell()


def _walk(fs, path, **options):
    return sorted((top, sorted(folders), sorted(files)) for top, folders, files in fs.walk(path, **options))


def _ls(fs, path, detail):
    """fsspec promises no order."""
    return sorted(fs.ls(path, detail=detail), key=lambda entry: entry["name"] if detail else entry)


def _get(fs, path, local, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "existing").mkdir()
        fs.get(path, f"{folder}/{local}", **options)
        return {
            str(found.relative_to(folder)) + "/" * found.is_dir(): b""
            if found.is_dir()
            else found.read_bytes()
            for found in Path(folder).rglob("*")
        }


def _put(fs, path, local, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in LOCAL_TREE.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        fs.put(f"{folder}/{local}", path, **options)


_COMPOUND = {"write": _write, "read": _read, "walk": _walk, "ls": _ls, "get": _get, "put": _put}


def _normalised(value, root):
    match value:
        case {"name": name, "type": kind, "size": size}:
            return (_normalised(name, root), kind, size)
        case dict():
            return {_normalised(key, root): _normalised(item, root) for key, item in value.items()}
        case list() | tuple():
            return [_normalised(item, root) for item in value]
        case str():
            return "" if value == root else value.removeprefix(f"{root}/")
        case Exception():
            return type(value)
    return value
