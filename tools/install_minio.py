"""Installs conda-forge's MinIO under .venv, with nothing but pip packages: python -m tools.install_minio"""

import asyncio

import rattler

from tools.servers import MINIO_PREFIX


async def install() -> None:
    records = await rattler.solve(
        ["conda-forge"], ["minio-server=2025.01.20"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, MINIO_PREFIX, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install())
