"""Every kind of operation, each checked against a dict."""

import contextlib
import random

import numpy as np
import pytest

import warmfs
from tests.helpers import KIB


class Workload:
    def __init__(self, bucket, options, directory, scratch, seed):
        self._bucket, self._options, self._directory, self._scratch = bucket, options, directory, scratch
        self._random = random.Random(seed)
        self._root = f"{bucket.name}/{directory}/files"
        self._files = {}
        self._step = 0
        self._deck = []
        self.fs = warmfs.filesystem(bucket.protocol, **options)

    def run_one(self):
        """A deck is shuffled and played out, so that a short run meets every operation."""
        if not self._deck:
            self._deck = [name for name in vars(Workload) if name.startswith("do_")]
            self._random.shuffle(self._deck)
        getattr(self, self._deck.pop() if len(self._files) >= 3 else "do_pipe_many")()

    def audit(self):
        """Through the vendor's own client, past the proxy."""
        keys = {path.partition("/")[2]: data for path, data in self._files.items()}
        assert sorted(self._bucket.keys(f"{self._directory}/files/")) == sorted(keys)
        assert [key for key, data in keys.items() if self._bucket.get(key).data != data] == []
        assert self._bucket.pending_uploads(self._directory) == []

    def do_pipe_many(self):
        written = {self._any_name(): self._data() for _ in range(4)}
        self.fs.pipe(written)
        self._files |= written

    def do_create(self):
        path, data = self._any_name(), self._data(large=self._random.random() < 0.3)
        if path in self._files:
            with pytest.raises(FileExistsError):
                self.fs.pipe_file(path, data, mode="create")
        else:
            self.fs.pipe_file(path, data, mode="create")
            self._files[path] = data

    def do_write(self):
        path, data = self._any_name(), self._data(large=True)
        with self.fs.open(path, "wb") as file:
            for start in range(0, len(data), 300 * KIB):
                file.write(data[start : start + 300 * KIB])
        self._files[path] = data

    def do_discard(self):
        with contextlib.suppress(ZeroDivisionError), self.fs.open(self._any_name(), "wb") as file:
            file.write(self._data(large=True))
            raise ZeroDivisionError

    def do_append(self):
        path, data = self._existing(), self._data()
        with self.fs.open(path, "ab") as file:
            file.write(data)
        self._files[path] += data

    def do_put(self):
        path, data = self._any_name(), self._data(large=self._random.random() < 0.3)
        (self._scratch / "put").write_bytes(data)
        self.fs.put_file(self._scratch / "put", path)
        self._files[path] = data

    def do_get(self):
        self.fs.get_file(path := self._existing(), self._scratch / "got")
        assert (self._scratch / "got").read_bytes() == self._files[path]

    def do_cat_many(self):
        paths = self._random.sample(sorted(self._files), 3)
        assert self.fs.cat(paths) == {path: self._files[path] for path in paths}

    def do_cat_ranges(self):
        data = self._files[path := self._existing()]
        starts = [self._random.randint(-len(data), len(data)) for _ in range(4)]
        ends = [self._random.randint(0, len(data)) for _ in starts]
        expected = [data[start:end] for start, end in zip(starts, ends, strict=True)]
        assert self.fs.cat_ranges([path] * 4, starts, ends) == expected

    def do_read(self):
        data = self._files[path := self._existing()]
        with self.fs.open(path) as file:
            assert b"".join(iter(lambda: file.read(100 * KIB), b"")) == data
            start = file.seek(self._random.randint(0, len(data)))
            assert file.read(1000) == data[start : start + 1000]

    def do_prefetch(self):
        self.fs.prefetch(path := self._existing())
        assert self.fs.cat_file(path) == self._files[path]

    def do_copy(self):
        source, target = self._existing(), self._any_name()
        self.fs.cp_file(source, target)
        self._files[target] = self._files[source]

    def do_move(self):
        source, target = self._existing(), self._any_name()
        self.fs.mv(source, target)
        self._files[target] = self._files.pop(source)

    def do_remove(self):
        self.fs.rm(path := self._existing())
        del self._files[path]

    def do_remove_directory(self):
        self.fs.rm(directory := self._existing().rpartition("/")[0], recursive=True)
        self._files = {path: data for path, data in self._files.items() if not path.startswith(directory)}

    def do_list(self):
        assert self.fs.find(self._root) == sorted(self._files)
        assert self.fs.ls(self._root) == sorted({path.rpartition("/")[0] for path in self._files})
        assert self.fs.glob(f"{self._root}/*/1") == sorted(p for p in self._files if p.endswith("/1"))

    def do_look(self):
        path = self._any_name()
        assert self.fs.exists(path) == (path in self._files)
        assert self.fs.size(path := self._existing()) == len(self._files[path])

    def do_checkpoint(self):
        url = f"{self._bucket.protocol}://{self._bucket.name}/{self._directory}/run"
        self._step += 1
        state = {"frozen": np.arange(30_000), "trained": np.frombuffer(self._data(), np.uint8)}
        with warmfs.checkpoint.CheckpointManager(url, keep_last=2, **self._options) as manager:
            manager.save(self._step, state)
            np.testing.assert_equal(manager.restore(), state)
            assert manager.steps() == list(range(1, self._step + 1))[-2:]

    def _any_name(self):
        return f"{self._root}/{self._random.choice('abc')}/{self._random.randrange(4)}"

    def _existing(self):
        return self._random.choice(sorted(self._files))

    def _data(self, *, large=False):
        size = self._random.choice([0, 1, 5000, 200 * KIB])
        return self._random.randbytes(size + large * (self._bucket.part_size + 1))
