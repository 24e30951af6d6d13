"""Compiles proto/ into the descriptor set that the package reads at run time."""

from importlib import resources
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def compile_contract(package: Path) -> None:
    proto = Path(__file__).resolve().parents[2] / "proto"
    sources = [*sorted(proto.glob("tensorops/v1/*.proto")), *proto.glob("grpc/health/v1/*.proto")]
    arguments = [
        "protoc",
        f"--proto_path={proto}",
        f"--proto_path={resources.files('grpc_tools') / '_proto'}",
        "--include_imports",
        f"--descriptor_set_out={package / 'contract.binpb'}",
        *map(str, sources),
    ]
    if protoc.main(arguments) != 0:
        raise RuntimeError(f"cannot compile {proto}; build from a whole checkout")


class ContractHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A source distribution has no proto/, and carries the result.
        if not Path(self.root, "PKG-INFO").exists():
            compile_contract(Path(self.root, "src/tensorops"))
