"""Makes the Linux wheel: the pure package, with the programs and the native module."""

import os
import platform
import runpy
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]
# Debian 12's, which two of the bundled libraries come from.
GLIBC = "2_36"


class PureMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        pure = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
        metadata.update({field: pure[field] for field in metadata["dynamic"]})


class Contents(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux" or version == "editable":
            raise RuntimeError(
                "the repository's root builds only an ordinary Linux wheel; for another system or "
                "an editable install, take client/python"
            )
        self._contents = tempfile.TemporaryDirectory()
        contents = Path(self._contents.name)
        runpy.run_path(str(PACKAGE / "hatch_build.py"))["compile_contract"](contents)
        # pip's settings for its isolated build would break the environments that the script makes.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "PIP_BUILD_TRACKER", "_PYPROJECT_HOOKS"))
        }
        major, minor = sys.version_info[:2]
        script = ROOT / "scripts/lib/wheel-contents"
        subprocess.check_call([script, f"{major}.{minor}", contents], env=environment)
        build_data["force_include"][str(contents)] = "tensorops"
        build_data["pure_python"] = False
        python = f"cp{major}{minor}"
        build_data["tag"] = f"{python}-{python}-manylinux_{GLIBC}_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._contents.cleanup()
