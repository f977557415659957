"""What a filesystem has done."""

from dataclasses import asdict, dataclass


@dataclass(slots=True, kw_only=True)
class Stats:
    """Counts since the filesystem was made. Evictions and sizes describe the caches, which may be shared."""

    requests: int = 0
    retries: int = 0
    bytes_served: int = 0
    bytes_fetched: int = 0
    bytes_uploaded: int = 0
    ram_hits: int = 0
    ram_misses: int = 0
    ram_evictions: int = 0
    ram_bytes: int = 0
    disk_hits: int = 0
    disk_misses: int = 0
    disk_evictions: int = 0
    disk_bytes: int = 0

    def to_dict(self) -> dict[str, int]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join(f"{name:<16}{value:>16,}" for name, value in self.to_dict().items())
