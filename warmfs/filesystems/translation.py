"""From fsspec's options, paths and arguments to those of a `Client`, and from its entries back."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from fsspec import AbstractFileSystem

from warmfs.client import (
    Attributes,
    Client,
    Driver,
    Entry,
    Place,
    is_private,
)
from warmfs.filesystems import conventions
from warmfs.filesystems.conventions import Details, has_slash, refuse_arguments
from warmfs.filesystems.instances import SharedInstances, shared_client
from warmfs.options import is_unset, without_hints
from warmfs.urls import another_store, is_universal_path, split_scheme, url_of


class Translator(AbstractFileSystem, metaclass=SharedInstances):  # type: ignore[misc]
    """What all the methods of a `WarmFileSystem` share."""

    driver: ClassVar[type[Driver]]
    protocol: ClassVar[tuple[str, ...]]
    _strip_protocol = conventions.StripProtocol()

    def __init_subclass__(cls) -> None:
        if driver := vars(cls).get("driver"):
            cls.protocol, cls.root_marker = driver.protocol, driver.root

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.client = Client(
            self._make_driver(options), functools.partial(shared_client, type(self), options)
        )

    @classmethod
    def _identifying(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that make one filesystem differ from another. It is made from these alone."""
        return without_hints(options)

    def _make_driver(self, options: Mapping[str, Any]) -> Driver:
        return self.driver(options)

    @classmethod
    def _get_kwargs_from_urls(cls, path: Any) -> dict[str, Any]:
        return cls.driver.options_in(path)

    def _check_upath(self, path: Any) -> None:
        """Raise if a `UPath` belongs to another filesystem."""
        if split_scheme(path)[0] not in ("", *self.protocol):
            raise another_store(path)

    def _text(self, path: Any) -> str:
        if type(path) is str:
            return path
        if is_universal_path(path):
            self._check_upath(path)
        return url_of(path)

    def _name(self, path: Any) -> str:
        return self.client.name_of(path if type(path) is str else self._text(path))

    def _name_to_read(self, path: Any, arguments: dict[str, Any]) -> str:
        """Takes the arguments that ask for a version out of `arguments`."""
        name = self._name(path)
        for version_id in [
            arguments.pop(each) for each in conventions.VERSION_ARGUMENTS if each in arguments
        ]:
            if not is_unset(version_id):
                name = self.client.name_of_version(name, str(version_id))
        return name

    def _places(self, paths: Any) -> Place | list[Place]:
        return conventions.to_places(paths, self._name)

    def _place_list(self, paths: Any) -> list[Place]:
        places = self._places(paths)
        places = [places] if isinstance(places, Place) else places
        is_pattern = self.client.naming.is_pattern
        if any(is_pattern(place.name) for place in places) and conventions.is_called_by_a_mapper():
            return [place._replace(is_literal=True) for place in places]
        return places

    def _opening(self, path: Any, mode: str, arguments: dict[str, Any]) -> tuple[str, str, Attributes]:
        """The first arguments of the client's `open`. Callers pass those of a write whatever the mode."""
        if arguments:
            kept = self.client.driver.write_parsers
            arguments = conventions.without_own_options(arguments, self.storage_options, kept)
        elif mode == "r":
            return self._name(path), mode, {}
        name = (
            self._name_to_read(path, arguments) if mode == "r" else self.client.file_name_of(self._text(path))
        )
        return name, mode, self._attributes(arguments)

    def _attributes(self, arguments: Mapping[str, Any]) -> Attributes:
        """Refuses whatever else is among the `arguments`."""
        refuse_arguments(arguments, self.client.driver.write_parsers)
        return self.client.driver.attributes(arguments) if arguments else {}

    def _refreshed(self, name: str, refresh: bool, arguments: Mapping[str, Any]) -> str:
        refuse_arguments(arguments)
        if refresh:
            self.client.invalidate(name)
        return name

    async def _entry(self, path: Any) -> Entry:
        return await self.client.info(self._name(path), has_slash=has_slash(path))

    def details_of(self, entry: Entry) -> Details:
        """An entry as `info` gives it."""
        kind = "directory" if entry.is_directory else "file"
        details: Details = {"name": entry.name, "size": entry.known_size, "type": kind}
        if entry.mtime is not None:
            details["mtime"] = entry.mtime
        if entry.version and not entry.is_directory and not is_private(entry.version):
            details |= {"version": entry.version} | self._vendor_details(entry)
        return details

    def _vendor_details(self, entry: Entry) -> Details:
        """A file's details again, under the keys that users of the store's usual library know."""
        return {}

    def _report(self, entries: list[Entry], detail: bool) -> Any:
        by_name = {entry.name: entry for entry in entries}
        return {name: self.details_of(entry) for name, entry in by_name.items()} if detail else list(by_name)
