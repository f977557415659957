"""Preconditions on generations and ETags."""

import dataclasses

from tools.gcs_fake.messages import ApiError, Request
from tools.gcs_fake.storage import StoredObject

_SUFFIXES = ("GenerationMatch", "GenerationNotMatch", "MetagenerationMatch", "MetagenerationNotMatch")


@dataclasses.dataclass(frozen=True)
class Conditions:
    generation: int | None = None
    not_generation: int | None = None
    metageneration: int | None = None
    not_metageneration: int | None = None

    @classmethod
    def of(cls, request: Request, prefix: str = "if") -> "Conditions":
        return cls(*(request.number(prefix + suffix) for suffix in _SUFFIXES))

    def check(self, stored: StoredObject | None) -> None:
        generation, metageneration = (stored.generation, stored.metageneration) if stored else (0, 0)
        if self.generation not in (None, generation) or self.metageneration not in (None, metageneration):
            raise _not_met()
        if stored is None and (self.not_generation, self.not_metageneration) != (None, None):
            raise _not_met()
        if self.not_generation == generation or self.not_metageneration == metageneration:
            raise _not_modified()


def check_etag(request: Request, etag: str) -> None:
    """For reads only: writes ignore these headers."""

    def listed_in(header: str) -> bool:
        return any(item.strip().strip('"') in ("*", etag) for item in request.headers[header].split(","))

    if "if-match" in request.headers and not listed_in("if-match"):
        raise _not_met()
    if "if-none-match" in request.headers and listed_in("if-none-match"):
        raise _not_modified()


def _not_met() -> ApiError:
    return ApiError(412, "conditionNotMet", "At least one of the pre-conditions you specified did not hold.")


def _not_modified() -> ApiError:
    return ApiError(304, "notModified", "Not Modified")
