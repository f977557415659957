"""The files behind a web server, changed under the names that its clients use."""

import itertools
import os
import shutil
from urllib.parse import unquote

_seconds = itertools.count(1_600_000_000)  # nginx tells versions apart by the second.


class Website:
    def __init__(self, folder, endpoint, **options):
        self.folder, self.endpoint, self.options = folder, endpoint, options

    def pipe(self, url, data=None):
        for each, content in url.items() if data is None else [(url, data)]:
            path = self._path(each)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_name("next").write_bytes(content)
            os.utime(path.with_name("next"), (0, next(_seconds)))
            path.with_name("next").replace(path)

    def mv(self, url, other):
        self._path(url).replace(self._path(other))

    def rm(self, url, recursive=False):
        shutil.rmtree(self._path(url), ignore_errors=True) if recursive else self._path(url).unlink()

    def _path(self, url):
        return self.folder / unquote(url.removeprefix(self.endpoint + "/"))
