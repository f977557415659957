"""The filesystem of each kind of store: S3, GCS, Azure, local files, memory, HTTP and any other of fsspec's.

Those of the clouds have the methods and keys of s3fs, gcsfs and adlfs. The docstrings are the manual's page
on stores.
"""

import datetime
import sys
from collections.abc import Mapping
from typing import Any, cast

import fsspec
from fsspec.implementations.chained import ChainedFileSystem

from warmfs.client import (
    AzureDriver,
    Driver,
    Entry,
    GcsDriver,
    LocalDriver,
    MemoryDriver,
    S3Driver,
    WebDriver,
    WrappedDriver,
)
from warmfs.filesystems.base import WarmFileSystem
from warmfs.filesystems.conventions import Details, operation
from warmfs.options import without_hints
from warmfs.urls import another_store, refuse_other_options


class BucketFileSystem(WarmFileSystem):
    """These rules hold for S3, GCS and Azure.

    **Names.** A `.` or `..` segment is refused, and `a//b` is a different name from `a/b`. `mkdir`,
    `makedirs` and a recursive `put` write an empty object as a directory's marker, and so does `fsspec.open`
    for the parent of a new file. If the store refuses markers, a directory appears once it holds a file. Only
    `fs.mkdir("bucket")` creates a bucket. `rmdir` and a recursive `rm` of a bucket delete it.

    **A file and a directory can share a name.** Hadoop and some consoles leave an empty `data` beside
    `data/1`. `data/` then always means the directory, and a call that deletes or is recursive raises
    `NotADirectoryError` if only the file exists. `data` means the directory to `isdir`, `ls`, `find`, `walk`
    and `du`, both to a recursive call, and the file to any other call. A copy into a local folder leaves out
    such a file if it is empty, and is refused otherwise. `prefetch` and `local_path` look for a directory
    only behind an empty file.

    `open`, `touch`, `put_file` and `cp_file` refuse to write over a directory. `pipe` and bulk calls skip
    that check to save a request, and write a file beside the directory. Under a file's name, reads raise
    `FileNotFoundError` and writes succeed, but making a directory raises `NotADirectoryError`.

    **Metadata.** A write without a `content_type` gets one that is guessed from its name. Appends, and copies
    between buckets, keep the source's content headers and metadata. To recognise its own write after a
    lost reply, warmfs adds `warmfs-write-id` (`warmfs_write_id` on Azure) to the metadata of conditional
    writes and of S3's multipart uploads. An object that is stored with `Content-Encoding: gzip` is read as
    stored, so open it with `compression="gzip"`.

    An append also keeps the tags, the storage class, the encryption key, the access list and a legal hold, as
    they are when its upload starts, or a second before. If the list changes later, while a large append or a
    transaction is under way, the append fails with `ObjectChangedError` rather than undo that. A filesystem's
    tags are added to the object's. An `acl` that is given to `open` replaces the list, while a filesystem's
    does not. An append needs no right to read or set a list or a lock. Without that right, or if the server
    keeps failing to show the list, it writes the object as a new one would be, with the filesystem's `acl` if
    it has one. It does not ask again for ten minutes.

    **Details.** `info` has `name`, `size`, `type`, `mtime` in whole seconds, and `version`. S3 adds `Key`,
    `Size`, `ETag`, `LastModified` and `VersionId`. GCS adds `generation` and `updated`, and Azure adds
    `etag`, `last_modified` and `version_id`. `checksum` and `ukey` change with the content, but are not the
    store's ETag or CRC.

    **Old versions.** With `version_aware=True`, in a bucket that keeps versions, an open file goes on reading
    after its object is replaced. `open`, `cat`, `get`, `info` and `sign` then accept `version_id=` or
    `generation=`. A name can also end in a version: `?versionId=ID` on S3, `#ID` or `?generation=ID` on GCS,
    and `?versionid=ID` on Azure. Such a name can be read and copied, but not written or removed. A URL that
    ends in a version turns the option on, though `#` does so only before 16 digits.

    **Redirects.** A download follows up to 20 redirects, but never from HTTPS to HTTP. No credential is sent
    to another host.
    """

    @operation
    async def metadata(self, path: Any, refresh: bool = False) -> dict[str, str]:
        """Return what was written as the object's `metadata`. This always asks a cloud store afresh."""
        return await self.client.metadata(self._name(path))

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        # fsspec.open goes on to write there, which brings back a directory that has gone meanwhile.
        is_before_write = sys._getframe(1).f_code is fsspec.core.open_files.__code__
        if not (is_before_write and self.client.has_just_written_in(self._name(path))):
            super().makedirs(path, exist_ok)

    def url(self, path: Any, expires: int = 3600, **kwargs: Any) -> str:
        """The same as `sign`, under the name that s3fs and adlfs use."""
        return self.sign(path, expires, **kwargs)

    def _check_upath(self, path: Any) -> None:
        super()._check_upath(path)
        given = without_hints(path.storage_options)
        of_the_store = {option: given[option] for option in given if option in self.driver.option_parsers}
        refuse_other_options(path, of_the_store, self.storage_options)


class S3FileSystem(BucketFileSystem):
    """On S3, an object's version is its ETag.

    **Uploads** carry a CRC32C if the server is known to check it, and otherwise an MD5. The filesystem's
    options for encryption, storage class, tags and access also apply to copies. If you give no tags, a copy
    or an append keeps those of its source. An append also keeps the object's KMS key and storage class. A
    copy or a move takes the bucket's own, as it does with Amazon's tools.

    An append takes one more request to read the access list, unless the bucket or the service is known to
    have none. It keeps a retention period that is known to outlast the bucket's default, which it would
    override. The old version stays locked in any case.

    **Downloads** are checked against the object's CRC or SHA, or else against an ETag that is an MD5. Finding
    the checksum of a large object costs one to three HEAD requests. An object that was uploaded in parts is
    not checked if it has no CRC, as after a large copy or append on a service other than Amazon's, or if it
    has only the CRCs of unequal parts. Nor is an object that has only an ETag and is encrypted with a KMS key
    or your own key.

    On servers other than Amazon's and MinIO, an ETag may only look like an MD5. Until one has matched, a
    mismatch has warmfs download the object again in other pieces, and then a few others of about its size.
    The object is damaged if the two downloads differ, or if one of the others matches its ETag. If nothing
    shows that the ETag is a checksum, warmfs returns the bytes, logs that they are unchecked, and caches them
    as doubted. Once an object of about that size in the bucket has matched its ETag, every filesystem and
    process that shares the cache drops the doubted bytes and checks a new download.

    Some servers give MD5s to some objects and opaque ETags of the same form to others. warmfs tells them
    apart by the encryption headers, and on Alibaba OSS by the object's type. Without such a sign, a sound
    object cannot be told from a damaged one, so reading it raises `OSError` unless `verify_downloads` is off.

    **Access points.** An ARN can stand for a bucket, as in
    `warms3://arn:aws:s3:us-west-2:123456789012:accesspoint/reports/a.csv`. Listings spell it
    `accesspoint:reports`, which is accepted too. Multi-region and Object Lambda access points, Outposts and
    S3 Express buckets are refused.

    **Other services.** warmfs recognises Alibaba OSS, Backblaze B2, Cloudflare R2, CoreWeave, DigitalOcean
    Spaces, Huawei OBS and Hugging Face by their host names, and learns what any other server supports from
    its replies.

    - Ceph refuses quoted ETags, so warmfs drops the quotes once it has seen that.
    - Hugging Face cannot copy parts, so a large append or a copy of over 5 GiB passes through your process.
      It stores no metadata, so after a lost reply warmfs recognises its own write by the content.
    - R2 needs parts of equal size. They are 32 MiB, so raise `part_size` to stream more than 312 GiB. Gzip
      objects get `Cache-Control: no-transform`, because R2 would otherwise inflate them.
    - MinIO refuses `a//b`, and does not list `a/b` beside a file `a`.
    - A server without `ListObjectsV2` cannot be listed past its first page.
    """

    driver = S3Driver

    def _vendor_details(self, entry: Entry) -> Details:
        return {
            "Key": entry.name,
            "Size": entry.size,
            "ETag": f'"{entry.version}"',
            "LastModified": to_datetime(entry.mtime),
            "VersionId": entry.version_id or None,
        }


class GcsFileSystem(BucketFileSystem):
    """On GCS, an object's version is its generation. Uploads and downloads are checked by CRC32C.

    **Large writes** are parallel multipart uploads. They write each byte once, which matters because buckets
    in several regions bill every byte written. The object has a CRC32C but no MD5.

    A multipart upload cannot carry a condition, or metadata names with capitals. Such writes, and appends
    to a file that is large or was not just written here, first make a temporary `.warmfs-*.part` object
    beside the target, and then move or compose it into place.
    warmfs hides that object in listings, but other clients and bucket notifications see it. If a killed
    process leaves one behind, a recursive `rm` of its directory removes it.

    Parts are sent one after another, through a resumable session, in the cases below. A session has only one
    checksum, at its end, so bytes that are damaged on the way fail the write.

    - `part_size` is under 5 MiB, or multipart uploads are not permitted or not supported, as on emulators.
    - The write needs a temporary object that would stay or cost money. That is so in a bucket with a
      retention policy, a default hold or a class colder than Standard, and for credentials that may not read
      and delete throughout the bucket. If warmfs may not see the bucket's settings, it judges by one of its
      objects, and uses a session if there is none.

    An append keeps the object's storage class, KMS key, ACL and retention, and its temporary object is
    private. If the bucket now refuses that ACL, the object becomes private. An object under a hold cannot be
    appended to. A copy or a move takes the bucket's class and key, and its default ACL unless you give `acl`.

    In a bucket that keeps versions, an open file goes on reading after its object is replaced, even without
    `version_aware`.

    In a bucket with a hierarchical namespace, directories are its folders, but `mv` still moves a tree one
    object at a time. Zonal buckets are not supported. A name cannot hold a line break or exceed 1,024 bytes.
    Google may serve a public object to anonymous readers from its own cache, by default for an hour.
    """

    driver = GcsDriver

    def _vendor_details(self, entry: Entry) -> Details:
        updated = to_datetime(entry.mtime)
        return {"generation": entry.version, "updated": updated and f"{updated:%Y-%m-%dT%H:%M:%S}.000Z"}


class AzureFileSystem(BucketFileSystem):
    """On Azure, a blob's version is its ETag. Each upload request carries an MD5.

    **Downloads** are checked against the blob's stored MD5, or else against the CRC that warmfs adds to the
    metadata of a blob of several blocks, as `warmfs_crc64`. Append blobs, page blobs and blobs with neither
    are not checked. Either can be stale, so after a mismatch warmfs downloads the blob again, in ranges whose
    MD5s the service computes as it sends them.

    **Writes** make block blobs, to which adlfs cannot append. warmfs cannot replace a blob of another type,
    and adds at most 4 MiB at a time to an append blob. Azure cannot abort an upload, so the blocks of a
    discarded write stay hidden until the blob's next write, or for a week. If two writers stage blocks for
    one name, the first to close wins, and the other gets `ObjectChangedError`.

    **Data Lake files**, such as those that Spark makes on ADLS Gen2 and OneLake, accept no blocks. warmfs
    holds the replacement in memory and sends it in one request. When a filesystem's writes of this kind
    exceed 128 MiB, it writes a `.warmfs-*.part` blob beside the file and renames that. This needs the `dfs`
    endpoint. That blob is private until it takes the file's ACL, and its owner and group if those may be set.
    If the group cannot be kept, the new group gets no rights.

    **Copies**, moves and appends keep a blob's tags and chosen tier, and an append keeps its encryption
    scope. A copy to a new name can stay pending, and warmfs waits for it. Other clients see an empty blob
    meanwhile, which warmfs refuses to read, and removes if the copy fails, is interrupted or stalls for an
    hour. A copy over an existing blob appears whole. A blob with snapshots is not deleted. A blob's own
    time-based immutability policy stays with its old version.

    **Names.** A directory's marker is an empty blob with `hdi_isfolder=true`, so a file and a marked
    directory cannot share a name. warmfs refuses to write a name that has a backslash or a segment ending in
    a dot, because Azure may store it under another name. The limits are 1,024 characters and 254 segments.
    """

    driver = AzureDriver

    @property
    def account_name(self) -> str:
        return cast(AzureDriver, self.client.driver).account_name

    def _vendor_details(self, entry: Entry) -> Details:
        return {
            "etag": f'"{entry.version}"',
            "last_modified": to_datetime(entry.mtime),
            "version_id": entry.version_id or None,
        }


def to_datetime(seconds: float | None) -> datetime.datetime | None:
    return None if seconds is None else datetime.datetime.fromtimestamp(seconds, datetime.UTC)


class LocalFileSystem(WarmFileSystem):
    """A local file's version is made from its inode, size, mtime and ctime.

    A mount whose timestamps are coarser than 10 ms can hide a second change of the same size within one tick,
    and a network mount's attribute cache can delay any change. Files under `/proc` and `/sys` are streamed,
    and their `size` is `None`. Only `put_file` and the command's `cp` read pipes and devices.

    **A write** goes to a hidden `.warmfs-*.part` file, which is synced to disk and renamed over the target.
    That breaks hard links to the old file. The hidden file is never open to more people than its target.

    **Modes** follow `cp`. A replaced file keeps its mode, owner, group and access list. If the group cannot
    be kept, the new group gets no more rights than everyone had. A new copy of a local file or directory
    takes the source's mode less the umask, but a directory stays writable for its owner.

    **Links** are followed by every call that copies or reads a tree. A link that leads back to a directory
    above it, or links nested more than 16 deep, raise `OSError` with `ELOOP` before anything is copied.
    Listings and `expand_path` show links to directories but do not enter them. `rm` and `mv` act on the link
    itself, and their wildcards never go through one.
    """

    driver = LocalDriver


class MemoryFileSystem(WarmFileSystem):
    driver = MemoryDriver


class WebFileSystem(WarmFileSystem):
    """HTTP is read-only and has no listings. Paths are whole URLs, escaped as in a browser.

    Every request is a GET, so presigned URLs work. warmfs asks for uncompressed replies, and returns the
    bytes as they are sent. It keeps no cookies and trusts a CDN's answer. It follows up to 20 redirects. Once
    a redirect leaves the URL's origin, other than to upgrade to HTTPS, the only headers of yours that are
    still sent are `Accept`, `Accept-Language`, `Cache-Control` and `User-Agent`.

    Every file can seek, but the cost and the guarantee depend on the server:

    - With ranges, a length and a strong ETag, reads are parallel and cached across opens, and every change is
      noticed.
    - With a weak ETag or only `Last-Modified`, reads are parallel. A change is noticed if it alters those
      headers or the size.
    - With neither, the file is streamed, and a far seek makes a new request. After a seek, a change is
      noticed only if it alters the size or a block that was already read.
    - Without ranges or a length, the file is streamed, and going back to an uncached block starts it over.
      Every change is noticed.

    Without a length, `size` is `None` until the end has been read. A reply that ends only by closing its
    connection cannot be told from one that was cut short.

    The URL's query and your headers are part of the disk cache's key, so a new token or signature fetches the
    file again. nginx makes its ETag from the size and the second of the last change, so a file that changed
    within the current second is requested again a second later.
    """

    driver = WebDriver

    @classmethod
    def _parent(cls, path: Any) -> str:
        scheme, _, rest = cls._strip_protocol(path).partition("?")[0].partition("://")
        return f"{scheme}://{rest.rstrip('/').rpartition('/')[0] or rest}"

    def unstrip_protocol(self, name: str) -> str:
        return f"warm{self._name(name)}"


class WrappedFileSystem(WarmFileSystem, ChainedFileSystem):  # type: ignore[misc]
    """`warm::` puts the cache over any other fsspec filesystem.

    **Reads** cannot pin a version, so warmfs compares `info` before and after each range. That is slow where
    `info` lists a whole directory, as on FTP, or where a range means reading from the start, as in a
    compressed archive. Put the cache under an archive instead, as in `zip://a.csv::warms3://bucket/a.zip`. A
    time in whole seconds counts as a version only once it is two seconds old by this machine's clock. A
    coarser time can hide a change of the same size.

    **A write** goes to a hidden `.warmfs-*.part` file, which the filesystem's own `mv` or `cp_file` puts in
    place. A filesystem that has neither is opened with `autocommit=False`, and is trusted to honour that.
    Copies pass through this process. A replaced file keeps its mode on a local disk and over SFTP, and gets
    the mode of a new file elsewhere.

    Calls to the other filesystem are made one at a time, unless it is asynchronous, local or in memory. Pass
    `max_concurrency` if you know that it is safe for threads. After a fork, it is made again from its
    options.

    warmfs believes what the other filesystem says. fsspec's HTTP and FTP filesystems report a refusal as a
    missing file, empty directories exist only if the filesystem keeps them, and `rm` and `mv` enter a link
    that is not reported as one.
    """

    driver = WrappedDriver

    @classmethod
    def _identifying(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """The filesystem underneath is made first, so that this one is shared exactly as that one is."""
        options = super()._identifying(options)
        others = {name: value for name, value in options.items() if name not in cls.driver.option_parsers}
        inner, protocol = options.get("fs"), options.get("target_protocol")
        if (inner is None) == (protocol is None) or not isinstance(inner, fsspec.AbstractFileSystem | None):
            raise ValueError(
                "warm needs one filesystem underneath: write warm::sftp://host/path, or pass fs="
            )
        return others | {"fs": inner or fsspec.filesystem(protocol, **options.get("target_options") or {})}

    def _make_driver(self, options: Mapping[str, Any]) -> Driver:
        self.fs = inner = options["fs"]
        self.root_marker = inner.root_marker
        return WrappedDriver(options, inner.client.driver if isinstance(inner, WarmFileSystem) else None)

    def _check_upath(self, path: Any) -> None:
        """It may be of this filesystem, or of the one underneath."""
        protocol, options = path.protocol, path.storage_options
        if not protocol or (protocol == "warm" and options.get("fs") is self.fs):
            return
        if protocol == "warm":
            protocol, options = options.get("target_protocol"), options.get("target_options", {})
        if protocol not in cast(WrappedDriver, self.client.driver).inner_schemes:
            raise another_store(path)
        refuse_other_options(path, options, self.fs.storage_options)

    def _parent(self, path: Any) -> str:
        return str(self.fs._parent(self._name(path)))

    def unstrip_protocol(self, name: str) -> str:
        return f"warm::{self.fs.unstrip_protocol(self._name(name))}"
