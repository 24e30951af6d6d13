"""Lists the cases, tells scripts/bench what they need, or runs one of them."""

import ast
import importlib
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from options import CORES, arguments, parser

PACKAGES = ("torch", "tensorflow-cpu", "keras", "onnxruntime", "grpcio")


@dataclass(frozen=True)
class Case:
    module: str
    name: str
    needs: list[str]
    description: str


def find_cases() -> Iterator[Case]:
    """Reads the source, since no one environment can import every case."""
    for path in sorted(Path(__file__).with_name("cases").glob("*.py")):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            match node:
                case ast.FunctionDef(decorator_list=[ast.Call(ast.Name("case"), needs)]):
                    name, text = node.name.replace("_", "-"), ast.get_docstring(node) or ""
                    yield Case(path.stem, name, list(map(ast.literal_eval, needs)), text)


def choose(cases: list[Case], name: str) -> list[Case]:
    chosen = [case for case in cases if f"{case.name}-".startswith(f"{name}-")]
    if not chosen:
        parser.error(f"there is no case {name}; --list names them")
    return chosen


def describe_machine() -> str:
    fields = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    # A virtual machine often has a generic name, which the family and model tell apart.
    details = ", ".join(f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields)
    installed = (each for name in PACKAGES for each in importlib.metadata.distributions(name=name))
    versions = ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in installed))
    return f"{CORES} cores of {fields.get('model name', 'a processor')} ({details}); {versions}"


def main() -> None:
    cases = list(find_cases())
    chosen = {case.name: case for name in arguments.names for case in choose(cases, name)}
    chosen = chosen or {case.name: case for case in cases}
    if arguments.run:
        case = chosen[arguments.run]
        print(f"\n## {case.name}\n\n{case.description}\n\n{describe_machine()}")
        if arguments.quick:
            print("With --quick, the sizes are smaller and the figures mean nothing.")
        module = importlib.import_module(f"cases.{case.module}")
        getattr(module, case.name.replace("-", "_"))()
    elif arguments.plan:
        lines = (" ".join([case.name, *case.needs]) for case in chosen.values())
        print(arguments.python, arguments.baseline, *lines, sep="\n")
    elif arguments.list:
        for case in chosen.values():
            print(f"{case.name:21}{case.description.splitlines()[0]}")
    else:
        sys.exit("Run this through scripts/bench.")


if __name__ == "__main__":
    main()
