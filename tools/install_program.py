"""Installs a program from conda-forge under .venv: python -m tools.install_program minio"""

import asyncio
import sys

import rattler

from tools.servers import INSTALLED

PACKAGES = {"minio": "minio-server=2025.01.20", "python": "python=3.14", "s5cmd": "s5cmd=2.3.0"}


async def install(program: str) -> None:
    records = await rattler.solve(
        ["conda-forge"], [PACKAGES[program]], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, INSTALLED / program, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
