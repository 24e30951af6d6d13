"""What only the Linux wheel has: its programs, and libraries that keep to themselves."""

import ctypes.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorops
from harness import ROOT, python, wheel_only

pytestmark = wheel_only

PACKAGE = Path(tensorops.__file__).parent
PARQUET_MODULE = PACKAGE / "_bundled/lib/tensorops/libtensorops_parquet.so"
SCRIPTS = Path(sysconfig.get_path("scripts"))
PINNED = ROOT / "build/toolchain/env/lib"
SCORES = """
import numpy as np, tempfile, tensorops
from onnx_models import pipeline_of, scaler
with tensorops.serve() as server, tensorops.Client(server.address) as client:
    client.publish_pipeline("p", pipeline_of(scaler(2)))
    print(client.run_pipeline("p", {"x": [1.5]}).outputs["y"])
    client.load_map("m", [1], [[0.5]])
    with tempfile.NamedTemporaryFile() as file:
        client.export_parquet("m", file.name)
        client.load_file("n", file.name, quiet=True)
        import pyarrow.parquet
        print(pyarrow.parquet.read_table(file.name)["value"][0], client.open_map("n")[1])
    try:
        client.get_map("absent")
    except tensorops.MapAbsentError:
        import grpc, onnxruntime
        session = onnxruntime.InferenceSession(scaler(3).SerializeToString())
        ask = grpc.insecure_channel(server.address).unary_unary("/grpc.health.v1.Health/Check")
        print(session.run(None, {"x": np.float32([1.5])})[0], ask(b""))
"""


@pytest.mark.parametrize(
    "start",
    [
        "import grpc, onnxruntime, pyarrow, ssl, tensorops",
        "import tensorops, ssl, pyarrow, onnxruntime, grpc",
        "import os, sys; sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL); import tensorops",
        "import sys, tensorops; [sys.modules.pop(m) for m in [*sys.modules] if 'tensorops' in m]",
        # Another release of the C++ library, and the very libraries that ours are copies of.
        f"from ctypes import *; CDLL({ctypes.util.find_library('stdc++')!r}, RTLD_GLOBAL)",
        f"from ctypes import *; CDLL({str(PINNED / 'libgrpc++.so')!r}, RTLD_GLOBAL)",
    ],
    ids=["last", "first", "global", "twice", "old-libstdc++", "same-grpc"],
)
def test_it_works_beside_other_libraries(start):
    assert (
        python(start + SCORES, cwd=Path(__file__).parent)
        == "[3.]\n[0.5] [0.5]\n[4.5] b'\\x08\\x01'\n"
    )


def test_no_symbol_of_the_module_binds_to_anothers_library():
    (module,) = PACKAGE.glob("_native.*.so")
    loaded = subprocess.check_output(["ldd", module], text=True)
    loaded += subprocess.check_output(["ldd", PARQUET_MODULE], text=True)
    libraries = [Path(line.split()[2]) for line in loaded.splitlines() if " => " in line]
    ours = [each for each in libraries if each.name.startswith("tensorops_")]
    others = {each.name.partition(".")[0] for each in libraries if each not in ours}
    assert others <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "libresolv", "librt"}
    listing = subprocess.check_output([PINNED.parent / "bin/nm", "-DU", module, *ours], text=True)
    names = [row[2] for row in map(str.split, listing.splitlines()) if row[1:2] not in ([], ["A"])]
    assert len(names) > 10_000
    assert [name for name in names if not name.startswith("tensorops_")] == ["PyInit__native"]


def test_the_commands_are_installed_and_find_parquet_with_no_path(address, blocking, tmp_path):
    def run(name, *arguments):
        return subprocess.check_output([SCRIPTS / name, *arguments], env={"PATH": os.devnull})

    assert blocking.get_server_info().version.encode() in run("tensorops-server", "--version")
    pq.write_table(pa.table({"k": [1], "v": [2]}), tmp_path / "m.parquet")
    run("tensorops", "-a", address, "map", "load", "m", tmp_path / "m.parquet")
    assert blocking.open_map("m")[1] == 2
