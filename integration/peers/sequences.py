"""Random calls, most of which aim at something that exists."""

from integration.peers.calls import Call
from integration.peers.states import directories_in, files_in

# No name is in both pools: MinIO cannot list a directory beside a file of its name.
DIRECTORIES = ("d", "d/sub", "d/sub/deep", "d 2", "é+ü", "é+ü/k=v")
BASE_NAMES = ("a.txt", "a.txt.bak", "b c.txt", "1+1.bin", "日本.txt", "50%25.bin")
FILES = tuple(f"{folder}/{name}".lstrip("/") for folder in ("", *DIRECTORIES) for name in BASE_NAMES)
PATTERNS = ("*", "*.txt", "d/*", "d*/*.txt", "**/*.bin", "d/**", "*/?.txt", "d/sub/[ab1]*", "é+ü/*", "no*")


def first_state(random):
    return {name: _data(random) for name in random.sample(FILES, 7)}


def next_call(random, state):
    choices = _Choices(random, state)
    return random.choice([choices.reading, choices.browsing, choices.writing, choices.rearranging])()


def _data(random):
    return bytes(random.choices(b"abcdef\n", k=random.choice([0, 1, 12, 12, 40, 40])))


class _Choices:
    def __init__(self, random, state):
        self.random, self.state = random, state

    def one(self, *choices):
        return self.random.choice(choices)

    def mostly(self, existing, pool):
        return self.one(*(sorted(existing) if existing and self.random.random() < 0.85 else pool))

    def file(self):
        return self.mostly(files_in(self.state), FILES)

    def two_files(self):
        return list(dict.fromkeys([self.file(), self.file()]))

    def target(self):
        return self.one(self.file(), self.one(*FILES))

    def directory(self):
        return self.mostly(directories_in(self.state), DIRECTORIES)

    def anything(self):
        return self.one(self.file(), self.file(), self.directory(), self.directory(), self.directory() + "/")

    def top(self):
        return self.one("", self.directory(), self.anything())

    def pattern(self):
        return self.one(*PATTERNS)

    def flag(self):
        return self.one(False, True)

    def depth(self):
        return self.one(None, None, 1, 2)

    def span(self):
        return self.one(None, 0, 1, 5, -3, 100), self.one(None, None, 0, 4, 9, -1, 100)

    def steps(self):
        seeks = [("seek", self.one(0, 3, 100)), ("seek", 2, 1), ("seek", 0, 2)]
        reads = [("read",), ("read", 0), ("read", 5), ("readline",), ("readline",), ("readlines",)]
        return self.random.choices(seeks + reads, k=4)

    def reading(self):
        (start, end), files = self.span(), self.two_files()
        starts, ends = [self.one(0, 1) for _ in files], [self.one(4, 100) for _ in files]
        return self.one(
            Call("cat", self.one(self.file(), self.anything(), self.pattern())),
            Call("cat", files, on_error=self.one("raise", "omit", "return")),
            Call("cat_file", self.file(), start=start, end=end),
            Call("cat_ranges", files, starts=starts, ends=ends),
            Call("read", self.file(), steps=self.steps()),
            Call("read", self.one(self.file(), self.anything()), mode=self.one("r", "rb")),
            Call("get", self.one(self.file(), files), local=self.one("new", "new/", "existing")),
            Call(
                "get",
                self.one(self.anything(), self.pattern()),
                local=self.one("new", "new/", "existing"),
                recursive=self.one(True, True, False),
            ),
        )

    def browsing(self):
        return self.one(
            *(Call(method, self.anything()) for method in ("info", "size", "exists", "isfile", "isdir")),
            Call("ls", self.top(), detail=self.flag()),
            Call("find", self.top(), maxdepth=self.depth(), withdirs=self.flag(), detail=self.flag()),
            Call("glob", self.pattern(), detail=self.flag()),
            Call("walk", self.top(), maxdepth=self.depth()),
            Call("du", self.top(), total=self.flag()),
        )

    def writing(self):
        data = _data(self.random)
        folder = self.one(*DIRECTORIES)
        return self.one(
            Call("pipe", self.target(), value=data),
            *(
                Call("write", self.target(), mode=mode, chunks=[data, data[:3]])
                for mode in ("wb", "ab", "xb")
            ),
            Call("write", self.target(), mode=self.one("w", "a"), chunks=["é\n", data.decode()]),
            Call("touch", self.target(), truncate=self.flag()),
            self.one(Call("mkdir", folder), Call("makedirs", folder, exist_ok=self.flag())),
            Call("put", self.one(self.target(), folder + "/"), local=self.one("up.txt", "up.txt", "missing")),
            Call(
                "put", folder + self.one("", "/"), local=self.one("tree", "tree/", "tree/*"), recursive=True
            ),
        )

    def rearranging(self):
        method, folder = self.one("cp", "mv"), self.one(*DIRECTORIES)
        source = self.directory()
        # A peer would copy a tree into itself, and then delete the copy.
        apart = self.one(
            *(name for name in (*DIRECTORIES, "new") if name.split("/")[0] != source.split("/")[0])
        )
        return self.one(
            Call("rm", self.one(self.file(), self.two_files(), self.pattern())),
            Call("rm", self.anything(), recursive=self.one(True, True, False)),
            self.one(Call("rm_file", self.file()), Call("rmdir", self.directory())),
            Call(method, self.file(), self.one(*FILES)),
            Call(method, self.one(self.file(), self.two_files()), folder + "/"),
            Call(method, self.one("*.txt", "d/*.txt", "d 2/*.*"), "é+ü/"),
            Call(method, source + self.one("", "/"), apart + self.one("", "/"), recursive=True),
        )
