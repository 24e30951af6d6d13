"""A bundle's version that follows the server's maps, and whose checks carry their own rows."""

import numpy as np
import pytest
import tensorops
from harness import command, real_server
from onnx_models import parse
from tensorops._pipelines._bundle import Bundle, Check, Table
from tensorops.convert import from_onnx

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(5000, 4)).astype(np.float32)
SLOTS = RANDOM.integers(2500, size=300)
IDS = np.arange(300)
FOLLOW = {"rows": "live.rows", "slots": "live.slots"}


@pytest.fixture
def address():
    with real_server() as address:
        with tensorops.Client(address) as client:
            # They have moved on since the bundle's were copied.
            client.load_map("live.rows", np.arange(len(ROWS)), ROWS + 1, encoding="half")
            client.load_map("live.slots", IDS, SLOTS[::-1])
        yield address


def bundle_of(factor):
    """The keys of one table come from the other, by way of a model."""
    body = "s = Gather(slots, ids) k = Add(s, s) r = Gather(rows, k) y = Mul(r, factor)"
    constants = {"rows": ROWS, "slots": SLOTS, "factor": np.float32(factor)}
    model = parse(f"g (int64[N] ids) => (float[N, 4] y) {{ {body} }}", **constants)
    return from_onnx(model.SerializeToString(), {"ids": IDS[:9]})


def assert_scores(client, factor, rows=ROWS + 1):
    expected = rows.astype(np.float16).astype(np.float32)[2 * SLOTS[::-1]] * factor
    np.testing.assert_array_equal(client.run_pipeline("m", {"ids": IDS}).outputs["y"], expected)


def test_new_weights_keep_reading_the_live_rows(client):
    client.publish("m", bundle_of(2), follow=FOLLOW)
    assert_scores(client, 2)
    client.publish("m", bundle_of(3), follow=FOLLOW)
    client.apply_changes({"live.rows": (np.arange(len(ROWS)), -ROWS)})
    assert_scores(client, 3, -ROWS)
    client.rollback_pipeline("m")
    assert_scores(client, 2, -ROWS)
    assert [x.name for x in client.list_maps() if not x.options.read_only] == [*FOLLOW.values()]


def test_a_saved_bundle_follows_too(blocking, address, tmp_path):
    bundle_of(2).save(tmp_path)
    blocking.publish("m", tmp_path, follow=FOLLOW)
    assert_scores(blocking, 2)
    bundle_of(5).save(tmp_path)
    flags = [f"--follow={name}={live}" for name, live in FOLLOW.items()]
    assert "rows" not in command(address, "pipeline", "publish", "m", tmp_path, *flags)
    assert_scores(blocking, 5)
    assert "rows: live.rows" in command(address, "pipeline", "versions", "m")


def test_the_checks_still_run(blocking):
    bundle = bundle_of(2)
    bundle._checks[0].outputs["y"][3, 1] += 1
    with pytest.raises(tensorops.Error, match=r'output "y" has .* at \[3, ?1\]'):
        blocking.publish("m", bundle, follow=FOLLOW)
    assert len(blocking.list_maps()) == 2


@pytest.mark.parametrize(
    ("follow", "error", "message"),
    [
        ({"rows": "live.slots"}, tensorops.Error, "which it is to follow, is DT_INT64"),
        ({"rows": "gone"}, tensorops.MapAbsentError, '"gone"'),
        ({"row": "live.rows"}, ValueError, "the bundle's maps are"),
    ],
)
def test_a_followed_map_must_exist_and_match(blocking, follow, error, message):
    with pytest.raises(error, match=message):
        blocking.publish("m", bundle_of(2), follow=follow)
    assert len(blocking.list_maps()) == 2


def test_a_vocabulary_is_followed_with_its_unknown_tokens(blocking, address, tmp_path):
    pipeline = tensorops.Pipeline()
    words = pipeline.input("words", str, [-1])
    pipeline.output("ids", pipeline.open_map("v").batch_lookup(words, default_value=0).values)
    table = Table(np.array([1, 2]), np.array([b"a", b"b"], object))
    check = Check({"words": np.array([b"b", b"new"], object)}, {"ids": np.array([2, 0])})
    bundle = Bundle._of(pipeline, {"v": table}, [check])
    blocking.load_map("vocabulary", ["new"], [7])
    blocking.publish("m", bundle, follow={"v": "vocabulary"})
    bundle.save(tmp_path)
    command(address, "pipeline", "publish", "m", tmp_path, "--follow", "v=vocabulary")
    assert blocking.run_pipeline("m", check.inputs).outputs["ids"].tolist() == [0, 7]


def test_a_versions_own_map_stays_while_it_is_followed(blocking):
    blocking.publish("m", bundle_of(2))
    blocking.publish("m", bundle_of(3), follow={"rows": "m.1.rows"})
    assert blocking.prune_pipeline("m", keep=1) == [1]
    scores = blocking.run_pipeline("m", {"ids": IDS}).outputs["y"]
    np.testing.assert_array_equal(scores, ROWS[2 * SLOTS] * 3)
