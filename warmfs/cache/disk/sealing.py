"""Writing a sealed file as its bytes arrive."""

from collections.abc import Callable

from warmfs.cache.disk import seals
from warmfs.cache.disk.drafts import Draft
from warmfs.cache.disk.space import NoRoom
from warmfs.clock import Clock


class Sealing:
    """Of that `span` of an object. A failure drops the file, and fails nobody's read."""

    def __init__(
        self,
        draft: Draft,
        name: str,
        identity: bytes,
        span: range,
        clock: Clock,
        report: Callable[[OSError], None],
        *,
        is_wanted: bool,
    ) -> None:
        self.position = span.start
        self.is_kept = True
        self._draft = draft
        self._name = name
        self._identity = identity
        self.span = span
        self._clock = clock
        self._report = report
        self._is_wanted = is_wanted  # Asked for by name, and so never put on trial.
        self._sums = b""

    @property
    def is_complete(self) -> bool:
        return self.position == self.span.stop

    def add(self, data: memoryview) -> None:
        """The next bytes: whole pages, unless they are the last."""
        start, self.position = self.position, self.position + len(data)
        if self.is_kept:
            try:
                self._write(start, data)
            except OSError as error:
                self.is_kept = False
                if not isinstance(error, NoRoom):
                    self._report(error)

    def close(self) -> None:
        self._draft.close()

    def _write(self, start: int, data: memoryview) -> None:
        length = len(self.span)
        if start == self.span.start:
            newcomer = None if self._is_wanted else (self._identity, start)
            self._draft.reserve(length + seals.seal_bytes(length), newcomer)
        self._sums += seals.page_sums(self._identity, start, data)
        if not self.is_complete:
            self._draft.append(data)
            return
        self._draft.append(
            data, self._sums + seals.footer(self._name, self._identity, self.span.start, length)
        )
        self._draft.publish(self._name, self._clock.now_seconds())
