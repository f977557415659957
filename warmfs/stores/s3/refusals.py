"""What S3's error replies mean."""

import errno
from typing import NamedTuple
from xml.etree.ElementTree import Element

from warmfs.errors import bad_credentials, object_changed, os_error

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "IncompleteBody",
}
DAMAGED_IN_TRANSIT = {"BadDigest", "XAmzContentChecksumMismatch"}
EXPIRED_CREDENTIALS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "InvalidTokenId", "SignatureDoesNotMatch"}
_ERRNO_BY_CODE = {
    "AccessDenied": errno.EACCES,
    "BucketAlreadyExists": errno.EEXIST,
    "BucketAlreadyOwnedByYou": errno.EEXIST,
    "BucketNotEmpty": errno.ENOTEMPTY,
    "EntityTooLarge": errno.EFBIG,
    "KeyTooLongError": errno.ENAMETOOLONG,
    "NoSuchUpload": errno.EIO,
    "XMinioStorageFull": errno.ENOSPC,
}
_ERRNO_BY_STATUS = {
    400: errno.EINVAL,
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    507: errno.ENOSPC,
}
_ADVICE = {
    "AccessDenied": "check the credentials and the bucket's policy, and whether it needs requester_pays=True",
    "InvalidBucketName": "expected s3://bucket/key, with the bucket in lower case",
    "InvalidObjectState": "restore the object from its archive first",
    "RequestTimeTooSkewed": "set this machine's clock",
}


class Refusal(NamedTuple):
    status: int
    code: str = ""
    message: str = ""
    region: str | None = None

    @classmethod
    def read(cls, status: int, error: Element | None) -> "Refusal":
        if error is None:
            return cls(status)
        code, message = (_one_line(error.findtext(tag, "")) for tag in ("Code", "Message"))
        return cls(status, code, message, error.findtext("Region"))

    @property
    def is_transient(self) -> bool:
        return self.status in _TRANSIENT_STATUSES or self.code in _TRANSIENT_CODES

    @property
    def is_failed_condition(self) -> bool:
        return self.status == 412 or self.code in ("PreconditionFailed", "ConditionalRequestConflict")

    @property
    def is_missing_object(self) -> bool:
        return self.code == "NoSuchKey" or (self.status == 404 and not self.code)

    def __str__(self) -> str:
        return f"HTTP {self.status} {self.code}".strip() + (f" ({self.message})" if self.message else "")

    def to_error(self, name: str) -> OSError:
        url = f"s3://{name}"
        if self.is_missing_object:
            return os_error(errno.ENOENT, url)
        if self.code == "NoSuchBucket":
            bucket = name.partition("/")[0]
            advice = f"check its name and the endpoint, or create it with fs.mkdir({bucket!r})"
            return os_error(errno.ENOENT, url, f"The bucket {bucket!r} does not exist; {advice}")
        if self.is_failed_condition:
            return object_changed(url)
        if self.code in _BAD_CREDENTIALS | EXPIRED_CREDENTIALS:
            return bad_credentials(url, f"{self}; check or renew the key, secret and token")
        advice = "check the endpoint and region" if 300 <= self.status < 400 else _ADVICE.get(self.code, "")
        code = _ERRNO_BY_CODE.get(self.code) or _ERRNO_BY_STATUS.get(self.status, errno.EIO)
        return os_error(code, url, f"{self}; {advice}" if advice else str(self))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:300])
