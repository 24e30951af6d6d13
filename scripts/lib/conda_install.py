"""Makes PREFIX an environment of conda-forge's packages: conda_install.py PREFIX SPEC...

Each package's licences are copied to PREFIX/licenses, since the download cache may be cleared.
"""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)
    for record in prefix.glob("conda-meta/*.json"):
        licences = Path(json.loads(record.read_bytes())["extracted_package_dir"], "info/licenses")
        if licences.is_dir():
            shutil.copytree(licences, prefix / "licenses" / record.stem)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
