"""Checks that folders and Python modules depend one way, and keep clear of outer libraries."""

import ast
import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("client", "core", "include", "server", "wire")
PACKAGE = ROOT / "client/python/src/tensorops"
INCLUDE = re.compile(r'^#include [<"](.+)[>"]', re.MULTILINE)
# The start of a file's path, and what it must not include.
FORBIDDEN = {
    "core/|include/": "grpc|google/protobuf|prometheus|tensorops/v1|wire/|server/|client/",
    "core/redis/": "core/(?!base/|redis/|runtime/)|tensorops/map",
    "wire/": "server/|client/",
    "server/(?!transport/)[a-z_]+/": "grpcpp|wire/grpc_bridge",
    "server/": "client/",
    "client/": "server/",
}


def circle_in(uses: Mapping[Path, Mapping[Path, str]]) -> list[str]:
    """`uses` has, for each user and what it uses, one line that shows it."""
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        lines = [uses[user][used] for used, user in itertools.pairwise(error.args[1])]
        return ["\n  ".join(["These depend on each other:", *lines])]
    return []


def python_imports() -> dict[Path, dict[Path, str]]:
    """With the imports inside functions, and those for type checkers."""
    uses: defaultdict[Path, dict[Path, str]] = defaultdict(dict)
    for file in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for target in (base, *(base / each.name for each in node.names)):
                    if (module := target.with_suffix(".py")).is_file():
                        uses[file][module] = f"{file.relative_to(ROOT)} imports {module.name}"
    return uses


def main() -> int:
    faults: list[str] = []
    # For each folder, the folders that it includes, each with one line that does.
    uses: defaultdict[Path, dict[Path, str]] = defaultdict(dict)
    for file in sorted(path for folder in SOURCES for path in (ROOT / folder).rglob("*")):
        if file.suffix not in (".cc", ".cu", ".h"):
            continue
        name = file.relative_to(ROOT)
        for header in INCLUDE.findall(file.read_text(encoding="utf-8")):
            line = f"{name} includes {header}"
            if any(re.match(a, str(name)) and re.match(b, header) for a, b in FORBIDDEN.items()):
                faults.append(line)
            for target in (Path(header), Path("include", header)):
                if (ROOT / target).is_file() and target.parent != name.parent:
                    uses[name.parent].setdefault(target.parent, line)
    faults += circle_in(uses) + circle_in(python_imports())
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
