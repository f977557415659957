"""Adding a store. With this imported, `sqlite://a/b` is a row in the database that WARMFS_SQLITE names.

fsspec, the caches, `warmfs.open`, gfile and checkpoints then all work on it.
"""

import contextlib
import errno
import os
import sqlite3
import time
import uuid

import fsspec

from warmfs.client import Driver
from warmfs.errors import os_error
from warmfs.filesystems import WarmFileSystem
from warmfs.runtime import forks
from warmfs.stores.base import Entry, IfVersion, WriteSpec, check_condition, page_of
from warmfs.stores.blocking import unblocked


class SqliteStore:
    def __init__(self, database, stats):
        self.endpoint, self._stats = os.path.abspath(database), stats

    def credentials_identity(self):  # Processes of one user may share what the disk cache knows.
        return str(os.geteuid())

    def url(self, name):
        return f"sqlite://{name}"

    def stat(self, name):
        with self._transaction() as db:
            return self._find(db, name, is_required=True)

    def get(self, name, start, end):
        with self._transaction() as db:
            entry = self._find(db, name, is_required=True)
            (data,) = db.execute("SELECT data FROM objects WHERE name = ?", [name]).fetchone()
        return entry, data[start:end]

    def list_page(self, prefix, *, recursive, token, limit=None):
        with self._transaction() as db:
            return page_of(self._select(db, "instr(name, ?) = 1", prefix), prefix, recursive=recursive)

    def put(self, spec, data):
        with self._transaction() as db:
            check_condition(spec.condition, self._find(db, spec.name), self.url(spec.name))
            row = [spec.name, uuid.uuid4().hex, time.time(), bytes(data)]
            db.execute("REPLACE INTO objects VALUES (?, ?, ?, ?)", row)

    def delete(self, files):
        with self._transaction() as db:
            for file in files:
                if file.version and (current := self._find(db, file.name)):
                    check_condition(IfVersion(file.version), current, self.url(file.name))
                db.execute("DELETE FROM objects WHERE name = ?", [file.name])

    def make_directory(self, name):  # A row whose name ends in a slash marks a directory.
        self.put(WriteSpec(name + "/"), b"")

    def remove_directories(self, directories):
        self.delete([Entry(each.name + "/") for each in directories])

    @contextlib.contextmanager
    def _transaction(self):  # A fork has to wait, since an open connection cannot survive one.
        self._stats.counts.requests += 1
        with forks.postponed, contextlib.closing(sqlite3.connect(self.endpoint, timeout=60)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("CREATE TABLE IF NOT EXISTS objects (name TEXT PRIMARY KEY, version, mtime, data)")
            yield db

    def _select(self, db, where, value):
        rows = db.execute(f"SELECT name, length(data), version, mtime FROM objects WHERE {where}", [value])
        return [Entry(row[0][:-1], is_directory=True) if row[0][-1] == "/" else Entry(*row) for row in rows]

    def _find(self, db, name, is_required=False):
        if not (found := self._select(db, "name = ?", name)) and is_required:
            raise os_error(errno.ENOENT, self.url(name))
        return found[0] if found else None


class SqliteDriver(Driver):
    protocol = ("sqlite",)

    def make_store(self, options, stats):
        return unblocked(SqliteStore(os.environ["WARMFS_SQLITE"], stats), options.concurrency)


class SqliteFileSystem(WarmFileSystem):
    driver = SqliteDriver


fsspec.register_implementation("sqlite", SqliteFileSystem)
