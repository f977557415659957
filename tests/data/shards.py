import io
import tarfile


def archive(members, compression="", **options):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}", **options) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.type = len(data or b""), tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            tar.addfile(member, io.BytesIO(data or b""))
    return file.getvalue()


def shard(keys, compression="", size=1):
    """Each sample has a label and a picture, both made of its key."""
    fields = (("cls", 1), ("jpg", size))
    return archive(
        [(f"{key}.{kind}", str(key).encode() * n) for key in keys for kind, n in fields], compression
    )
