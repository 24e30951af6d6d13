"""Compiles proto/ into the descriptor set that the package reads at run time."""

from importlib import resources
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ContractHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root)
        if (package / "PKG-INFO").exists():
            return  # A source distribution has no proto/, and carries the result.
        proto = package.parent.parent / "proto"
        sources = [
            *sorted(proto.glob("tensorops/v1/*.proto")),
            *proto.glob("grpc/health/v1/*.proto"),
        ]
        arguments = [
            "protoc",
            f"--proto_path={proto}",
            f"--proto_path={resources.files('grpc_tools') / '_proto'}",
            "--include_imports",
            f"--descriptor_set_out={package / 'src/tensorops/contract.binpb'}",
            *map(str, sources),
        ]
        if protoc.main(arguments) != 0:
            raise RuntimeError(f"cannot compile {proto}; build from a whole checkout")
