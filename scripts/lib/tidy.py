"""Runs clang-tidy on the named files, in the units that a build compiles them in.

Usage: tidy.py BUILD_DIRECTORY FILE...

Most of clang-tidy's time goes on headers, so a unit's files are checked together. They are joined
into one text and not included, since some warnings are given only for a main file. A unit that has
passed is not checked again until its flags, or any text that it includes, change.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tensorops-tidy")
TIDY = ["clang-tidy-22", "--quiet"]
# Deprecations are left to GCC, since Clang finds them inside the standard library.
WARNINGS = [
    "-Wthread-safety",
    "-Wno-unknown-warning-option",
    "-Wno-deprecated-declarations",
    "-fno-caret-diagnostics",
]
# The pinned GCC finds its standard library and the other libraries without being told.
PINNED = ROOT / "build/toolchain/env"
HEADERS = [f"--gcc-install-dir={gcc}" for gcc in PINNED.glob("lib/gcc/*/*")]
HEADERS += ["-isystem", str(PINNED / "include")]


@dataclass
class Unit:
    files: list[Path]
    compiler: str
    flags: list[str]


def read_units(build: Path, wanted: set[Path]) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        files = [source]
        if source.suffix == ".cxx":
            files = [Path(name) for name in re.findall(r'#include "(.+)"', source.read_text())]
        compiler, *flags = shlex.split(entry["command"])
        units.append(Unit(files, compiler, flags[: flags.index("-o")]))
    # What the build leaves out, such as another project's example, gets the client's flags.
    client = next(unit for unit in units if ROOT / "examples/quickstart.cc" in unit.files)
    built = {file for unit in units for file in unit.files}
    units += [Unit([file], client.compiler, client.flags) for file in sorted(wanted - built)]
    for unit in units:
        unit.files = [file for file in unit.files if file in wanted]
    return [unit for unit in units if unit.files]


def check(unit: Unit, build: Path, settings: bytes) -> str:
    """Gives the findings, or nothing if there are none."""
    texts = {file: file.read_text(encoding="utf-8") for file in unit.files}
    joined = build / "tidy" / "-".join(unit.files[0].relative_to(ROOT).parts)
    joined.write_text("".join(texts.values()), encoding="utf-8")
    # With comments, which can silence a finding, and with the macros' definitions.
    preprocess = [unit.compiler, *unit.flags, "-E", "-C", "-dD", "-P", str(joined)]
    text = subprocess.run(preprocess, capture_output=True).stdout + joined.read_bytes()
    inputs = settings + shlex.join(unit.flags).encode() + text
    mark = PASSED / hashlib.sha256(inputs.replace(bytes(ROOT), b"")).hexdigest()
    if mark.exists():
        return ""
    command = [*TIDY, str(joined), "--", *unit.flags, *HEADERS, *WARNINGS]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode == 0:
        mark.touch()
        return ""
    lines = [f"{file}:{i + 1}" for file, text in texts.items() for i in range(text.count("\n"))]
    findings = re.sub(
        rf"{re.escape(str(joined))}:(\d+)", lambda at: lines[int(at[1]) - 1], result.stdout
    )
    return findings or f"clang-tidy failed on {joined}\n"


def main() -> int:
    build, *files = (Path(argument).resolve() for argument in sys.argv[1:])
    for directory in (PASSED, build / "tidy"):
        directory.mkdir(parents=True, exist_ok=True)
    settings = subprocess.check_output([*TIDY, "--version"])
    settings += (ROOT / ".clang-tidy").read_bytes() + Path(__file__).read_bytes()
    # The largest first, so that none is left to run alone at the end.
    units = sorted(read_units(build, set(files)), key=lambda unit: -len(unit.files))
    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(lambda unit: check(unit, build, settings), units):
            print(findings, end="", flush=True)
            failed |= bool(findings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
