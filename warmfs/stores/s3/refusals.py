"""What S3's error replies mean."""

import errno
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from warmfs.errors import bad_credentials
from warmfs.stores.http.refusals import Refusal, one_line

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
_ADVICE = {
    "AccessDenied": "check the credentials and the bucket's policy, and whether it needs requester_pays=True",
    "InvalidBucketName": "expected s3://bucket/key, with the bucket in lower case",
    "InvalidObjectState": "restore the object from its archive first",
    "RequestTimeTooSkewed": "set this machine's clock",
}


@dataclass(frozen=True)
class S3Refusal(Refusal):
    region: str | None = None

    prefix = "s3://"

    @classmethod
    def read(cls, status: int, error: Element | None) -> "S3Refusal":
        if error is None:
            return cls(status)
        code, message = (one_line(error.findtext(tag, "")) for tag in ("Code", "Message"))
        return cls(status, code, message, error.findtext("Region"))

    @property
    def is_transient(self) -> bool:
        return super().is_transient or self.code in _TRANSIENT_CODES

    @property
    def is_failed_condition(self) -> bool:
        return self.status == 412 or self.code in ("PreconditionFailed", "ConditionalRequestConflict")

    @property
    def is_missing_object(self) -> bool:
        return self.code in ("NoSuchKey", "NoSuchVersion") or (self.status == 404 and not self.code)

    @property
    def is_lost_race(self) -> bool:
        return self.status == 412 or self.code == "PreconditionFailed"

    def explain(self, name: str) -> OSError:
        if self.code == "NoSuchBucket":
            return self.missing_bucket(name)
        if self.code in _BAD_CREDENTIALS | EXPIRED_CREDENTIALS:
            return bad_credentials(self.prefix + name, f"{self}; check or renew the key, secret and token")
        advice = "check the endpoint and region" if 300 <= self.status < 400 else _ADVICE.get(self.code, "")
        return self.error(name, _ERRNO_BY_CODE.get(self.code), advice)
