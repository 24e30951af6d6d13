"""Makes programs that were built on the pinned libraries run without the checkout.

Usage: bundle.py PREFIX PROGRAM...

The programs are in PREFIX/bin, and the Parquet module may be in PREFIX/lib/tensorops. Every library
that they load, other than glibc's, is copied there. The libraries' licences go to
PREFIX/share/doc/tensorops, and so do their conda records, which vulnerability scanners read.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

TOOLCHAIN = Path(__file__).resolve().parents[2] / "build/toolchain"
CONDA = TOOLCHAIN / "env"
PARQUET_MODULE = "libtensorops_parquet.so"
GLIBC = re.compile(r"lib(c|dl|m|pthread|resolv|rt)\.so")


def libraries_of(programs: list[Path]) -> dict[str, Path]:
    """The file of each library, by the name that it is loaded under."""
    listing = subprocess.check_output(["ldd", *programs], text=True, env={"PATH": "/usr/bin:/bin"})
    found = re.findall(r"^\t(\S+) => (not found|.+(?= \(0x))", listing, re.MULTILINE)
    libraries = {name: Path(path).resolve() for name, path in found if not GLIBC.match(name)}
    for name, path in libraries.items():
        if not path.is_relative_to(TOOLCHAIN.resolve()):
            sys.exit(f"{name} is not one of the pinned libraries: {path}")
    return libraries


def without_checkout(library: bytes) -> bytes:
    """Moves the paths that conda wrote into a library to /usr.

    OpenSSL loads its configuration and modules from such paths, and on another machine any user
    may be able to create the checkout's.
    """
    return re.sub(
        re.escape(bytes(CONDA)) + rb"[^\0]*",
        lambda path: path[0].replace(bytes(CONDA), b"/usr").ljust(len(path[0]), b"\0"),
        library,
    )


def set_rpath(file: Path, rpath: str) -> None:
    # Unlike a RUNPATH, an RPATH wins over LD_LIBRARY_PATH, and also serves the libraries' imports.
    subprocess.check_call([CONDA / "bin/patchelf", "--force-rpath", "--set-rpath", rpath, file])


def copy_notices(libraries: set[Path], target: Path) -> None:
    (target / "conda-meta").mkdir(parents=True, exist_ok=True)
    for record in CONDA.glob("conda-meta/*.json"):
        package = json.loads(record.read_bytes())
        if libraries.isdisjoint(CONDA.resolve() / file for file in package["files"]):
            continue
        kept = {key: package.get(key) for key in ("name", "version", "build", "license", "sha256")}
        (target / "conda-meta" / record.name).write_text(json.dumps(kept, indent=2) + "\n")
        if (licences := CONDA / "licenses" / record.stem).is_dir():
            shutil.copytree(licences, target / "licenses" / record.stem, dirs_exist_ok=True)
    for name in ("libcivetweb1", "libcsv3"):
        notice = TOOLCHAIN / "debian/usr/share/doc" / name / "copyright"
        shutil.copyfile(notice, target / f"{name}.copyright")
    shutil.copytree(TOOLCHAIN / "arrow/licenses", target / "licenses/arrow", dirs_exist_ok=True)


def main() -> None:
    prefix = Path(sys.argv[1])
    programs = [prefix / "bin" / name for name in sys.argv[2:]]
    directory = prefix / "lib/tensorops"
    modules = list(directory.glob(PARQUET_MODULE))
    libraries = libraries_of(programs + modules)
    directory.mkdir(parents=True, exist_ok=True)
    for name, source in libraries.items():
        copy = directory / name
        # A running program may have the old file mapped, so it must not be written in place.
        copy.unlink(missing_ok=True)
        copy.write_bytes(without_checkout(source.read_bytes()))
        subprocess.check_call([CONDA / "bin/strip", "--strip-unneeded", copy])
        set_rpath(copy, "$ORIGIN")
    for program in programs:
        set_rpath(program, "$ORIGIN/../lib/tensorops")
    for module in modules:
        set_rpath(module, "$ORIGIN")
    copy_notices(set(libraries.values()), prefix / "share/doc/tensorops")


if __name__ == "__main__":
    main()
