"""Checks that folders depend one way, and that the inner ones keep clear of the outer libraries."""

import graphlib
import itertools
import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("client", "core", "include", "server", "wire")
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
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        lines = [uses[user][used] for used, user in itertools.pairwise(error.args[1])]
        faults.append("\n  ".join(["These folders depend on each other:", *lines]))
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
