"""Finds tensorops-server and the tensorops command."""

import shutil
from pathlib import Path

_IN_THE_WHEEL = Path(__file__).parent / "_bundled/bin"


def find_program(name: str) -> str | None:
    """The Linux wheel's own. The pure package has none, and takes the one on the PATH."""
    return str(_IN_THE_WHEEL / name) if _IN_THE_WHEEL.is_dir() else shutil.which(name)
