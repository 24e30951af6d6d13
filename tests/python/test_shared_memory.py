"""System shared memory, through NVIDIA's client and ours."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorops
import tritonclient.grpc as triton
from certificates import make_certificate
from harness import (
    IS_WHEEL,
    assert_same,
    python,
    scripted_server,
    server_process,
    wait_until,
    wheel_only,
)
from tritonclient.utils import InferenceServerException, serialize_byte_tensor
from tritonclient.utils import shared_memory as triton_memory

PREFIX = f"/tensorops-test-{secrets.token_hex(4)}"
ROWS = np.arange(100 * 16, dtype=np.float32).reshape(100, 16)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pipelines")
    pool = tensorops.Pipeline()
    keys = pool.input("keys", np.int64, [-1, 2])
    pool.output("sums", pool.open_map("rows").batch_lookup(keys, combiner="sum").values)
    pool.output("first", keys[..., 0])
    pool.save(directory / "pool.json")
    echo = tensorops.Pipeline()
    echo.output("words_again", echo.input("words", bytes, [-1]))
    echo.output("flags_again", echo.input("flags", bool, [-1]))
    echo.save(directory / "echo.json")
    return "--pipelines", directory, "--shared-memory-prefix", PREFIX


@contextmanager
def loaded_server(*flags, token=None, **options):
    with server_process(*flags, **options) as (address, process):
        with tensorops.Client(address, token=token) as client:
            client.load_map("rows", np.arange(len(ROWS)), ROWS)
        yield address, process


@pytest.fixture(scope="module")
def served(flags):
    with loaded_server(*flags) as (address, _):
        yield address


@pytest.fixture
def models(served):
    with triton.InferenceServerClient(served) as client:
        client.unregister_system_shared_memory()
        yield client


@pytest.fixture
def new_file():
    """Makes shared memory of a size, and gives its key and its path."""
    with ExitStack() as files:

        def make(size, prefix=PREFIX):
            key = f"{prefix}-{secrets.token_hex(4)}"
            path = Path("/dev/shm" + key)
            path.write_bytes(bytes(size))
            files.callback(path.unlink, missing_ok=True)
            return key, path

        yield make


def names(models, **options):
    return sorted(models.get_system_shared_memory_status(**options).regions)


def refusal(call, *args, **kwargs):
    with pytest.raises(InferenceServerException) as failure:
        call(*args, **kwargs)
    return failure.value.status().removeprefix("StatusCode.") + ": " + failure.value.message()


def random_keys(count, seed=0):
    return np.random.default_rng(seed).integers(len(ROWS), size=(count, 2))


def infer_pool(models, count, keys_at=("r", 0), sums_at=("r", 4096), sums_bytes=None, **options):
    keys, sums = triton.InferInput("keys", [count, 2], "INT64"), triton.InferRequestedOutput("sums")
    keys.set_shared_memory(keys_at[0], count * 16, keys_at[1])
    sums.set_shared_memory(sums_at[0], sums_bytes or count * 64, sums_at[1])
    outputs = [sums, triton.InferRequestedOutput("first")]
    return models.infer("pool", [keys], outputs=outputs, **options)


# Aligned, misaligned, and in the input's own place.
@pytest.mark.parametrize(("start", "sums_offset"), [(0, 4096), (4099, 1001), (64, 0)])
def test_tritonclient_passes_tensors_both_ways(models, start, sums_offset):
    key, keys = f"{PREFIX}-triton", random_keys(50)
    memory = triton_memory.create_shared_memory_region("r", key, 20_000)
    try:
        models.register_system_shared_memory("r", key, 10_000, offset=start)
        status = models.get_system_shared_memory_status("r").regions["r"]
        assert (status.key, status.offset, status.byte_size) == (key, start, 10_000)
        triton_memory.set_shared_memory_region(memory, [keys], offset=start)
        result = infer_pool(models, 50, sums_at=("r", sums_offset))
        output = result.get_output("sums")
        assert (output.datatype, output.shape) == ("FP32", [50, 16])
        at = start + sums_offset
        sums = triton_memory.get_contents_as_numpy(memory, np.float32, [50, 16], at).copy()
        assert_same(sums, ROWS[keys].sum(1))
        assert_same(result.as_numpy("first"), keys[:, 0])
        models.unregister_system_shared_memory("r")
        assert "NOT_FOUND" in refusal(infer_pool, models, 50)
        assert "NOT_FOUND" in refusal(models.get_system_shared_memory_status, "r")
    finally:
        triton_memory.destroy_shared_memory_region(memory)
    assert "system_shared_memory" in models.get_server_metadata().extensions


def test_strings_are_shared_beside_a_raw_input(models, new_file):
    key, path = new_file(0)
    packed = serialize_byte_tensor(np.array([b"a\0", b"", b"bc"], object)).item()
    path.write_bytes(packed.ljust(200, b"\0"))
    models.register_system_shared_memory("r", key, 200)
    words, flags = triton.InferInput("words", [3], "BYTES"), triton.InferInput("flags", [1], "BOOL")
    words.set_shared_memory("r", len(packed))
    flags.set_data_from_numpy(np.array([True]))
    output = triton.InferRequestedOutput("words_again")
    output.set_shared_memory("r", 100, 100)
    result = models.infer("echo", [words, flags], outputs=[output])
    size = result.get_output("words_again").parameters["shared_memory_byte_size"].int64_param
    assert path.read_bytes()[100 : 100 + size] == packed
    flags.set_shared_memory("r", 1)
    assert "is the byte 2" in refusal(models.infer, "echo", [words, flags])


def test_what_lies_outside_a_region_is_refused(models, new_file):
    key, path = new_file(8192)
    register = models.register_system_shared_memory
    for size, offset in [(8193, 0), (1, 8192), (2, 2**64 - 1), (2**64 - 1, 2)]:
        assert "has 8192 bytes, too few" in refusal(register, "r", key, size, offset)
    assert "byte_size is 0" in refusal(register, "r", key, 0)
    register("r", key, 5000)
    assert "ALREADY_EXISTS" in refusal(register, "r", key, 5000)
    assert '"keys": the region "r" has 5000' in refusal(infer_pool, models, 1, keys_at=("r", 4985))
    assert '"sums": the region' in refusal(infer_pool, models, 1, sums_at=("r", 2**63 - 1))
    assert "0 or more" in refusal(infer_pool, models, 1, sums_at=("r", -1))
    assert "byte_size is 63, but" in refusal(infer_pool, models, 1, sums_bytes=63)
    assert path.read_bytes() == bytes(8192)


def test_only_plain_files_with_the_prefix_can_be_registered(models, new_file):
    other, other_path = new_file(64, prefix="/tensorops-other")
    key, path = new_file(64)
    register = models.register_system_shared_memory
    assert refusal(register, "r", other, 64).startswith("PERMISSION_DENIED")
    for wrong in (f"{PREFIX}/..{other}", key + "\0"):
        assert "no other slash" in refusal(register, "r", wrong, 64)
    assert "name has 0 bytes" in refusal(register, "", key, 64)
    path.unlink()
    assert "No such file" in refusal(register, "r", key, 64)
    path.symlink_to(other_path)
    assert "cannot open" in refusal(register, "r", key, 64)
    path.unlink()
    os.mkfifo(path)
    assert "has 0 bytes" in refusal(register, "r", key, 64)
    assert names(models) == []


def test_there_are_no_cuda_regions_whether_shared_memory_is_on_or_off(models, address):
    with triton.InferenceServerClient(address) as without:
        for client in (models, without):
            client.unregister_cuda_shared_memory()
            client.unregister_cuda_shared_memory("r")
            assert not client.get_cuda_shared_memory_status().regions
            assert refusal(client.get_cuda_shared_memory_status, "r").startswith("NOT_FOUND")


@wheel_only
def test_it_is_off_by_default(connect, address, new_file):
    with triton.InferenceServerClient(address) as models:
        message = refusal(models.register_system_shared_memory, "r", new_file(64)[0], 64)
        assert message.startswith("UNIMPLEMENTED") and "--shared-memory-prefix" in message
    with pytest.raises(tensorops.Error, match="--shared-memory-prefix"):
        connect(address, shared_memory=PREFIX).run_pipeline("any", {})
    assert not list(Path("/dev/shm").glob(f"{PREFIX[1:]}-*.locked"))


@wheel_only
def test_a_region_belongs_to_its_credential_and_limits_hold(flags, new_file, tmp_path):
    (tmp_path / "tokens").write_text("read-only one\nread-write two\n")
    one, two = ({"authorization": f"Bearer {token}"} for token in ("one", "two"))
    limits = "--max-shared-regions", "2", "--max-shared-bytes", str(3 << 20)
    with (
        loaded_server(*flags, *limits, "--tokens", tmp_path / "tokens", token="two") as server,
        triton.InferenceServerClient(server[0]) as models,
    ):
        register = models.register_system_shared_memory
        (key, _), (other, _) = new_file(2 << 20), new_file(2 << 20)
        assert refusal(register, "r", key, 8192).startswith("UNAUTHENTICATED")
        register("r", key, 2 << 20, headers=one)
        infer_pool(models, 1, headers={"authorization": "bearer  one"})
        assert refusal(infer_pool, models, 1, headers=two).startswith("NOT_FOUND")
        assert "another credential" in refusal(register, "s", key, 64, headers=two)
        models.unregister_system_shared_memory(headers=two)
        assert (names(models, headers=one), names(models, headers=two)) == (["r"], [])

        assert "--max-shared-bytes" in refusal(register, "r", other, 2 << 20, headers=two)
        register("r", other, 64, headers=two)
        assert "--max-shared-regions" in refusal(register, "s", other, 64, headers=two)
        with (
            tensorops.Client(server[0], token="one", shared_memory=PREFIX) as client,
            pytest.warns(RuntimeWarning, match="--max-shared-regions"),
        ):
            check_pool(client, 3)


def test_a_certificate_is_a_credential(flags, new_file, tmp_path):
    server, server_key = make_certificate(tmp_path, "localhost")
    callers = [make_certificate(tmp_path, name) for name in ("one", "two")]
    (tmp_path / "ca").write_bytes(b"".join(certificate.read_bytes() for certificate, _ in callers))
    tls = "--tls-cert", server, "--tls-key", server_key, "--tls-client-ca", tmp_path / "ca"
    with server_process(*flags, *tls) as (address, _), ExitStack() as clients:
        address = address.replace("127.0.0.1", "localhost")
        one, two, one_again = (
            clients.enter_context(
                triton.InferenceServerClient(
                    address,
                    ssl=True,
                    root_certificates=server,
                    certificate_chain=certificate,
                    private_key=key,
                )
            )
            for certificate, key in [*callers, callers[0]]
        )
        one.register_system_shared_memory("r", new_file(64)[0], 64)
        assert (names(one_again), names(two)) == (["r"], [])


def test_a_region_that_is_unlinked_is_freed(models, new_file):
    key, path = new_file(64)
    models.register_system_shared_memory("gone", key, 64)
    models.register_system_shared_memory("kept", new_file(64)[0], 64)
    path.unlink()
    wait_until(lambda: names(models) == ["kept"])


@pytest.mark.parametrize("size_left", [0, 4096])
def test_a_region_that_has_shrunk_fails_the_call(models, new_file, size_left):
    key, path = new_file(1 << 20)
    models.register_system_shared_memory("r", key, 1 << 20)
    os.truncate(path, size_left)
    assert "has shrunk" in refusal(infer_pool, models, 200)
    os.truncate(path, 1 << 20)
    models.register_system_shared_memory("r", key, 1 << 20)
    infer_pool(models, 200)


def test_a_region_that_changes_during_calls_harms_no_other(models, served, new_file):
    size, stop = 1 << 20, threading.Event()
    key, path = new_file(size)

    def meddle():
        choices = np.random.default_rng(0)
        with path.open("r+b", buffering=0) as file:
            while not stop.wait(0.0005):
                file.truncate(choices.integers(size))
                file.truncate(size)
                os.pwrite(file.fileno(), choices.integers(101, size=64).tobytes(), 0)

    with ThreadPoolExecutor(1) as pool:
        meddling = pool.submit(meddle)
        try:
            for _ in range(100):
                with suppress(InferenceServerException):
                    models.register_system_shared_memory("r", key, size)
                try:
                    infer_pool(models, 10_000, sums_at=("r", 200_000 // 64 * 64))
                except InferenceServerException as error:
                    assert error.status() == "StatusCode.NOT_FOUND"
        finally:
            stop.set()
        meddling.result()
    with tensorops.Client(served) as client:
        check_pool(client, 3)


def check_pool(client, count, seed=0):
    keys = random_keys(count, seed)
    outputs = client.run_pipeline("pool", {"keys": keys}).outputs
    assert_same(outputs["sums"], ROWS[keys].sum(1))
    assert_same(outputs["first"], keys[:, 0])
    return outputs["sums"]


def is_shared(array):
    """Whether it lies in a mapping of one of our files."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, last = (int(part, 16) for part in line.split()[0].split("-"))
        if first <= array.ctypes.data < last:
            return PREFIX in line
    return False


@wheel_only
def test_our_client_shares_tensors_of_changing_sizes(connect, served, models):
    client = connect(served, shared_memory=PREFIX)
    for seed, count in enumerate([1, 0, 20_000, 7, 20_000, 19_999, 300, 300]):
        sums = check_pool(client, count, seed)
        assert not sums.flags.writeable
    assert is_shared(sums) and is_shared(check_pool(client, 20_000))
    assert not list(Path("/dev/shm").glob(f"{PREFIX[1:]}*"))

    strided = random_keys(20)[::2, ::-1]
    assert_same(client.run_pipeline("pool", {"keys": strided}).outputs["first"], strided[:, 0])
    echoed = client.run_pipeline("echo", {"words": ["é", "b"], "flags": [True]}).outputs
    assert echoed["words_again"].tolist() == ["é".encode(), b"b"]
    assert echoed["flags_again"].tolist() == [True]
    with pytest.raises(tensorops.KeyAbsentError):
        client.run_pipeline("pool", {"keys": [[0, 100]]})

    assert 0 < len(names(models)) <= 4
    del echoed
    client.close()
    wait_until(lambda: len(names(models)) == 1)
    assert_same(sums, ROWS[random_keys(300, 7)].sum(1))
    del sums
    wait_until(lambda: names(models) == [])


@wheel_only
def test_results_that_are_held_are_never_overwritten(connect, served, models):
    client = connect(served, shared_memory=PREFIX)
    held = [memoryview(check_pool(client, 5, seed)[1:]) for seed in range(40)]
    for seed, view in enumerate(held):
        assert_same(np.asarray(view), ROWS[random_keys(5, seed)].sum(1)[1:])
    assert len(names(models)) == 32
    del held[0]
    assert is_shared(check_pool(client, 5))


@wheel_only
def test_threads_and_tasks_share_a_client(served):
    with tensorops.Client(served, shared_memory=PREFIX) as client, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check_pool(client, 1 + seed * 7, seed).size, range(200)))

    async def run():
        async with tensorops.AsyncClient(served, shared_memory=PREFIX) as client:
            batches = [random_keys(9, seed) for seed in range(20)]
            calls = [client.run_pipeline("pool", {"keys": keys}) for keys in batches]
            for keys, result in zip(batches, await asyncio.gather(*calls), strict=True):
                assert_same(result.outputs["sums"], ROWS[keys].sum(1))

    asyncio.run(run())


@wheel_only
def test_our_client_registers_again_after_a_restart(connect, flags, tmp_path):
    address = f"unix:{tmp_path}/socket"
    client = connect(address, shared_memory=PREFIX, max_attempts=20)
    for seed in range(2):
        with loaded_server(*flags, listen=address):
            check_pool(client, 5, seed)
            assert is_shared(check_pool(client, 5, seed))


@wheel_only
def test_a_call_that_timed_out_leaves_its_region_to_the_server(flags):
    with (
        loaded_server(*flags) as (address, process),
        tensorops.Client(address, shared_memory=PREFIX) as client,
        triton.InferenceServerClient(address) as models,
    ):
        check_pool(client, 5)
        (first,) = names(models)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        with pytest.raises(tensorops.DeadlineExceededError):
            check_pool(client.with_timeout(0.05), 5)
        process.send_signal(signal.SIGCONT)
        assert is_shared(check_pool(client, 5, seed=1))
        wait_until(lambda: first not in names(models))


@wheel_only
def test_the_regions_of_a_killed_client_are_freed(served, models):
    program = f"""if True:
        import tensorops
        client = tensorops.Client({served!r}, shared_memory={PREFIX!r})
        print(client.run_pipeline("pool", {{"keys": [[1, 2]]}}).outputs["first"], flush=True)
        input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert child.stdout.readline() == b"[1]\n"
        assert len(names(models)) == 1
        child.kill()
    wait_until(lambda: names(models) == [])
    assert not list(Path("/dev/shm").glob(f"{PREFIX[1:]}*"))


@wheel_only
def test_a_forked_child_keeps_its_results_and_makes_its_own_calls(served):
    program = f"""if True:
        import asyncio, os, tensorops
        client = tensorops.Client({served!r}, shared_memory={PREFIX!r})
        looped, loop = tensorops.AsyncClient({served!r}), asyncio.new_event_loop()
        loop.run_until_complete(looped.list_maps())
        def first(key):
            return client.run_pipeline("pool", {{"keys": [[key, 0]]}}).outputs["first"]
        held, (parent_is_done, say_so) = first(1), os.pipe()
        if (child := os.fork()) == 0:
            os.read(parent_is_done, 1)
            print(held, first(3), client.bucketize([5], [0]), flush=True)
            print(len(asyncio.run(looped.list_maps())), flush=True)
            os._exit(0)
        del held
        print(first(2), flush=True)
        os.write(say_so, b"!")
        os.waitpid(child, 0)
        print(first(4), flush=True)
        os._exit(0)"""
    # Without grpcio's own care for forks, as conda-forge builds it.
    environment = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=60)
    assert printed.decode().splitlines() == ["[2]", "[1] [3] [1]", "1", "[4]"]


@wheel_only
def test_a_client_killed_before_its_registration_is_answered_leaves_no_file(flags):
    def files():
        return list(Path("/dev/shm").glob(f"{PREFIX[1:]}*.locked"))

    with loaded_server(*flags) as (address, process):
        program = f"""if True:
            import os, signal, tensorops
            client = tensorops.Client({address!r}, shared_memory={PREFIX!r})
            client.list_pipelines()
            os.kill({process.pid}, signal.SIGSTOP)
            client.run_pipeline("pool", {{"keys": [[1, 2]]}})"""
        with subprocess.Popen([sys.executable, "-c", program]) as child:
            wait_until(lambda: any(file.stat().st_size for file in files()))
            child.kill()
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: not files())


@wheel_only
def test_a_registration_is_never_sent_twice(connect):
    registrations = []

    def register(request, context):
        registrations.append(request)
        context.abort(grpc.StatusCode.UNAVAILABLE, "its answer was lost")

    handlers = {"SystemSharedMemoryRegister": register, "RunPipeline": lambda *_: b""}
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in handlers.items()}
    with scripted_server(**handlers) as address:
        assert (
            connect(address, shared_memory=PREFIX).run_pipeline(tensorops.Pipeline(), {}).outputs
            == {}
        )
    assert len(registrations) == 1


@pytest.mark.skipif(IS_WHEEL, reason="the wheel has shared memory")
def test_the_pure_package_uses_the_socket_and_says_so_once(served):
    program = f"""
        import tensorops, warnings
        warnings.simplefilter("always")
        for key in range(2):
            with tensorops.Client({served!r}, shared_memory={PREFIX!r}) as client:
                print(client.run_pipeline("pool", {{"keys": [[key, 0]]}}).outputs["first"])"""
    printed = python(program, stderr=subprocess.STDOUT)
    assert printed.count("using the socket") == 1 and printed.endswith("[0]\n[1]\n")


@pytest.mark.parametrize(
    ("addresses", "prefix"), [(["a:1", "b:1"], "/rank"), ("a:1", "rank"), ("a:1", "/a/b")]
)
def test_our_client_needs_one_address_and_a_prefix(addresses, prefix):
    with pytest.raises(ValueError, match="shared_memory"):
        tensorops.Client(addresses, shared_memory=prefix)
