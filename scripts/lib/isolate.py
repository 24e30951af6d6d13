"""Lets a Python module load the pinned libraries beside any other copies of them.

Usage: isolate.py PREFIX MODULE

bundle.py has filled PREFIX. A Python process may already have its own gRPC, protobuf, Abseil,
OpenSSL, Arrow and C++ library, and the loader would mix theirs with ours: it takes one library for
each name, and the first definition of each symbol. So the module's libraries and their symbols get
names that nothing else has. The programs share those libraries, and are changed to match.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bundle import CONDA, PARQUET_MODULE, libraries_of, set_rpath

MARK = "tensorops_"
# An exception or a thread's exit passes through everyone's frames, so a process has one unwinder.
UNWINDER = "libgcc_s.so.1"


def run(tool: str, *arguments: str | Path) -> str:
    return subprocess.check_output([CONDA / "bin" / tool, *arguments], text=True)


def defined_symbols(file: Path) -> set[str]:
    rows = map(str.split, run("nm", "--dynamic", "--defined-only", file).splitlines())
    # The absolute ones are the names of symbol versions.
    return {name.partition("@")[0] for _, kind, name in rows if kind != "A"}


def main() -> None:
    prefix, module = map(Path, sys.argv[1:])
    directory = prefix / "lib/tensorops"
    for_parquet = run("patchelf", "--print-needed", directory / PARQUET_MODULE).split()
    needed = {*libraries_of([module]), *for_parquet} - {UNWINDER}
    private = {name for name in needed if (directory / name).exists()}
    symbols = defined_symbols(module).union(
        *(defined_symbols(directory / each) for each in private)
    )
    symbols = {name for name in symbols if not name.startswith("PyInit_")}
    set_rpath(module, f"$ORIGIN/{os.path.relpath(directory, module.parent)}")

    def rename(file: Path) -> None:
        run("patchelf", "--rename-dynamic-symbols", new_symbols.name, file)
        renamed = private.intersection(run("patchelf", "--print-needed", file).split())
        changes = [word for each in renamed for word in ("--replace-needed", each, MARK + each)]
        if changes:
            run("patchelf", *changes, file)
        if file.name in private:
            run("patchelf", "--set-soname", MARK + file.name, file)
            file.rename(file.with_name(MARK + file.name))

    files = [module, *prefix.glob("bin/*"), *directory.iterdir()]
    with tempfile.NamedTemporaryFile("w") as new_symbols, ThreadPoolExecutor() as pool:
        new_symbols.writelines(f"{name} {MARK}{name}\n" for name in sorted(symbols))
        new_symbols.flush()
        list(pool.map(rename, [file for file in files if file.name != UNWINDER]))


if __name__ == "__main__":
    main()
