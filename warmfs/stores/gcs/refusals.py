"""What GCS's error replies mean."""

import errno
import json
import re
from dataclasses import dataclass

from warmfs.errors import bad_credentials
from warmfs.stores.http.refusals import Refusal, one_line

_CHECKSUM_MISMATCH = re.compile(r"\b(crc32c|md5|md5hash|checksum)\b.*(match|validation)", re.IGNORECASE)


@dataclass(frozen=True)
class GcsRefusal(Refusal):
    prefix = "gs://"

    @classmethod
    def read(cls, status: int, body: bytes) -> "GcsRefusal":
        try:
            error = json.loads(body)["error"]
            reason = (error.get("errors") or [{}])[0].get("reason", "")
            return cls(status, one_line(reason), one_line(error.get("message", "")))
        except (ValueError, LookupError, TypeError, AttributeError):  # A download's errors are plain text.
            return cls(status, "", one_line(body.decode(errors="replace")))

    @property
    def is_damaged_in_transit(self) -> bool:
        is_about_the_body = self.status in (400, 412) and self.code != "conditionNotMet"
        return is_about_the_body and bool(_CHECKSUM_MISMATCH.search(self.message))

    @property
    def is_failed_condition(self) -> bool:
        # An organization's policy is a precondition too.
        return self.status == 412 and self.code in ("", "conditionNotMet")

    @property
    def is_missing_object(self) -> bool:
        return self.status == 404 and not self._is_missing_bucket

    @property
    def _is_missing_bucket(self) -> bool:
        return self.status == 404 and "bucket does not exist" in self.message

    def explain(self, name: str) -> OSError:
        if self._is_missing_bucket:
            return self.missing_bucket(name)
        if self.status == 401:
            return bad_credentials(self.prefix + name, f"{self}; check or renew the credentials")
        if self.status == 409:
            return self.error(name, errno.ENOTEMPTY if "not empty" in self.message else errno.EEXIST)
        if "requester pays" in self.message.lower():
            return self.error(name, errno.EACCES, "pass requester_pays=True and project=")
        return self.error(name, errno.EACCES if self.status == 412 else None)
