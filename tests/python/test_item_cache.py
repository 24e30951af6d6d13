"""What depends on a stored item alone is computed once for that item, and is never out of date."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import tensorops
from harness import new_store, scrape, server_process, wait_until
from onnx_models import parse

ITEMS, TAGS, WIDTH = 500, 50, 4
SQUARE = parse(
    "g (float[N, 4] a, float[N, 1] b) => (float[N, 4] y) { s = Mul(a, a) y = Add(s, b) }"
)


class Shop:
    """A server's items and embeddings beside a copy of them. Small integers keep it all exact."""

    def __init__(self, client, process, **options):
        self.client, self._process = client, process
        self.random = np.random.default_rng(0)
        self.tags = self.random.integers(TAGS, size=(ITEMS, 3))
        self.price = np.arange(ITEMS, dtype=np.float32)[:, None]
        self.load_items()
        self.load_rows(**options)

    def load_items(self):
        columns = {"item": np.arange(ITEMS), "tags": self.tags, "price": self.price}
        self.client.load_table("items", columns, key="item", replace=True)

    def load_rows(self, name="rows", **options):
        self.rows = self.random.integers(9, size=(TAGS, WIDTH)).astype(np.float32)
        self.client.load_map(name, np.arange(TAGS), self.rows, replace=True, **options)

    def publish(self, *, gives_sums=False, independent_rows=True):
        p = tensorops.Pipeline()
        key = p.input("item", np.int64, [-1])
        tags = p.stored_input("tags", np.int64, [-1, -1], table="items", key=key)
        price = p.stored_input("price", np.float32, [-1, 1], table="items", key=key)
        sums = p.open_map("rows").batch_lookup(tags, combiner="sum").values
        inputs = {"a": sums, "b": price}
        model = p.onnx(SQUARE.SerializeToString(), inputs, independent_rows=independent_rows)
        p.output("y", model["y"])
        if gives_sums:
            p.output("sums", sums)
        self.client.publish_pipeline("rank", p, follow={"rows": "rows"})
        return self

    def expected(self, ids):
        return self.rows[self.tags[ids]].sum(1) ** 2 + self.price[ids]

    def run(self, ids, **inputs):
        return self.client.run_pipeline("rank", {"item": np.int64(ids), **inputs}).outputs

    def counts(self):
        series = scrape(self._process)
        return np.array([series[f"item_cache_{kind}_total"] for kind in ("hits", "misses")])

    def check(self, ids):
        """Gives how many rows came from the cache, and how many were computed for it."""
        before, ids = self.counts(), np.int64(ids)
        np.testing.assert_array_equal(self.run(ids)["y"], self.expected(ids), strict=True)
        return tuple(self.counts() - before)

    def fill(self):
        wait_until(lambda: self.check(range(ITEMS)) == (ITEMS, 0))


@contextmanager
def serving(*flags, **options):
    with server_process(*flags) as (address, process), tensorops.Client(address) as client:
        yield Shop(client, process, **options)


@pytest.fixture
def shop():
    with serving() as shop:
        yield shop


def test_an_item_is_computed_once(shop):
    shop.publish()
    assert shop.check([3, 1, 4]) == (0, 3)
    assert shop.check([4, 5, 1, 1, 9]) == (3, 2)
    assert shop.check([9]) == (1, 0)
    assert shop.check([]) == (0, 0)


def test_a_step_that_has_another_use_runs_for_every_item(shop):
    shop.publish(gives_sums=True).check([1, 2])
    assert shop.check([2, 3, 1]) == (2, 1)
    np.testing.assert_array_equal(shop.run([1, 7])["sums"], shop.rows[shop.tags[[1, 7]]].sum(1))


def test_a_change_to_an_item_costs_only_that_item(shop):
    shop.publish().fill()
    shop.price[7] = -1
    shop.client.apply_changes({"items": {"item": [7], "price": shop.price[7:8]}})
    assert shop.check(range(ITEMS)) == (ITEMS - 1, 1)
    shop.load_items()
    assert shop.check(range(ITEMS)) == (ITEMS, 0)
    shop.client.apply_changes({"items": tensorops.Change(erase_keys=[7])})
    with pytest.raises(KeyError, match="has no key"):
        shop.run([6, 7])


def insert(shop):
    shop.rows[3] += 1
    shop.client.open_map("rows").batch_insert([3], shop.rows[3:4])


def change(shop):
    shop.rows[5] += 1
    shop.client.apply_changes({"rows": ([5], shop.rows[5:6])})


def swap(shop):
    shop.load_rows("spare")
    shop.client.swap_maps([("rows", "spare")])


@pytest.mark.parametrize("write", [insert, change, swap, Shop.load_rows])
def test_the_next_call_sees_a_write_to_the_embeddings(shop, write):
    shop.publish().fill()
    write(shop)
    assert shop.check(range(ITEMS))[0] == 0
    shop.fill()


def test_nothing_is_kept_while_the_embeddings_keep_changing(shop):
    shop.publish().fill()
    counts = []
    for _ in range(20):
        change(shop)
        counts.append(shop.check(range(ITEMS)))
    assert (0, 0) in counts


def test_an_error_gives_the_position_in_the_call(shop):
    shop.tags[8] = [1, TAGS, 1]
    shop.load_items()
    shop.publish().check([1, 2])
    with pytest.raises(KeyError) as cached:
        shop.run([1, 2, 8])
    with pytest.raises(KeyError) as plain:
        shop.publish(independent_rows=False).run([1, 2, 8])
    assert str(cached.value) == str(plain.value)


def publish_model(client, model, features=lambda p, x: x, column=("price", np.float32, [-1, 1])):
    p = tensorops.Pipeline()
    stored = p.stored_input(*column, table="items", key=p.input("item", np.int64, [-1]))
    inputs = {"a": features(p, stored)}
    p.output("y", p.onnx(model.SerializeToString(), inputs, independent_rows=True)["y"])
    client.publish_pipeline("rank", p)


def test_so_does_an_error_after_the_lookups(shop):
    shop.price[9] = np.nan
    shop.load_items()
    model = parse("g (int64[N, 1] a) => (int64[N, 1] y) { y = Neg(a) }")
    publish_model(shop.client, model, lambda p, x: p.cast(x, np.int64))
    assert shop.run([1, 2])["y"].tolist() == [[-1], [-2]]
    with pytest.raises(ValueError, match="element 2 of input"):
        shop.run([1, 2, 9])


def test_a_call_that_fits_the_limit_without_the_cache_fits_with_it():
    model = parse(
        "g (float[N, 1] a) => (float[N, 1024] y) { y = MatMul(a, w) }",
        w=np.ones((1, 1024), np.float32),
    )
    with serving("--max-message-bytes", "4MiB") as shop:
        publish_model(shop.client, model)
        for count in 1, 450:
            np.testing.assert_array_equal(shop.run(range(count))["y"][:, 5], shop.price[:count, 0])


def test_random_numbers_are_drawn_for_each_call(shop):
    model = parse("g (float[N, 1] a) => (float[N, 1] y) { y = RandomNormalLike(a) }")
    publish_model(shop.client, model)
    assert shop.run([1])["y"] != shop.run([1])["y"]


@pytest.mark.parametrize("field", ["weights", "default_value"])
def test_a_constant_for_each_position_in_the_call_stays_with_its_position(shop, field):
    shop.tags[:2] = [[0, 1, TAGS], [2, 3, TAGS]]
    shop.load_items()
    by_position = np.float32([[1] * 3, [10] * 3])
    options = {
        "weights": {"weights": by_position, "default_value": np.float32(1)},
        "default_value": {"default_value": by_position[..., None].repeat(WIDTH, -1)},
    }[field]

    def pool(p, tags):
        return p.open_map("rows").batch_lookup(tags, combiner="sum", **options).values

    model = parse("g (float[N, 4] a) => (float[N, 4] y) { y = Neg(a) }")
    publish_model(shop.client, model, pool, ("tags", np.int64, [-1, 3]))
    assert (shop.run([0, 1])["y"][0] != shop.run([1, 0])["y"][1]).all()


def test_what_a_caller_passes_for_a_column_is_used_and_not_kept(shop):
    shop.publish().fill()
    before = shop.counts()
    y = shop.run([1, 2], price=np.float32([[100], [200]]))["y"]
    np.testing.assert_array_equal(y, shop.expected([1, 2]) - shop.price[[1, 2]] + [[100], [200]])
    assert (shop.counts() == before).all()


def test_a_model_that_may_mix_its_rows_is_not_cached(shop):
    assert shop.publish(independent_rows=False).check([1, 2]) == (0, 0)


def test_expiring_embeddings_are_not_cached():
    with serving(time_to_live=600) as shop:
        assert shop.publish().check([1, 2]) == (0, 0)


COUNT = parse(
    "g (int64[N, T] a) => (int64[N] y) { y = ReduceSum<keepdims=0>(a, k) }", k=np.int64([1])
)


@pytest.mark.parametrize(
    ("features", "is_cached"),
    [
        (lambda p, x: p.hash(p.tokenize(x, split="whitespace", length=3), 99), True),
        (lambda p, x: p.hash(p.tokenize(x, split="whitespace"), 99), False),
        (
            lambda p, x: p.stateless_shuffle(p.hash(p.concat([x], flatten=True), 99), seed=[1, 2]),
            False,
        ),
    ],
)
def test_features_that_depend_on_the_other_items_are_not_cached(shop, features, is_cached):
    titles = {"film": ["a", "b", "c", "d"], "title": ["up", "the big sleep", "u p", "red river"]}
    shop.client.load_table("films", titles, key="film")
    for name, independent_rows in ("cached", True), ("plain", False):
        p = tensorops.Pipeline()
        title = p.stored_input("title", str, [-1], table="films", key=p.input("film", str, [-1]))
        inputs = {"a": features(p, title)}
        model = p.onnx(COUNT.SerializeToString(), inputs, independent_rows=independent_rows)
        p.output("y", model["y"])
        shop.client.publish_pipeline(name, p)
    for films in "a", "ab", "dca", "bcda":
        cached, plain = (
            shop.client.run_pipeline(name, {"film": list(films)}).outputs["y"].tolist()
            for name in ("cached", "plain")
        )
        assert cached == plain
    assert tuple(shop.counts()) == ((6, 4) if is_cached else (0, 0))


@pytest.mark.parametrize("size", [0, 8192])
def test_a_small_cache_stays_within_its_size(size):
    with serving("--item-cache-bytes", str(size)) as shop:
        shop.publish()
        counts = [shop.check(shop.random.integers(200, size=n % 40)) for n in range(120)]
        assert (np.sum(counts, 0) > [0, 200]).all() if size else not np.any(counts)
        assert size / 2 <= scrape(shop._process)["item_cache_bytes"] <= size


def test_concurrent_calls_see_each_write_whole(shop):
    shop.tags[:] = [0, 1, 2]
    shop.load_items()
    shop.publish()
    versions, end = [0], time.monotonic() + 2.5

    def write(version):
        shop.client.apply_changes({"rows": ([0, 1, 2], np.full((3, WIDTH), version, np.float32))})
        versions.append(version)

    def read(seed):
        random = np.random.default_rng(seed)
        while time.monotonic() < end:
            least, ids = versions[-1], random.integers(ITEMS, size=30)
            (seen,) = np.unique(np.sqrt(shop.run(ids)["y"] - shop.price[ids]) / 3)
            assert seen in (range(least, versions[-1] + 2))

    write(0)
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, seed) for seed in range(3)]
        for version, pause in enumerate([1.1, 0.01, 0.01, 1.1], 1):
            time.sleep(pause)
            write(version)
        for reader in readers:
            reader.result()
    assert shop.counts()[0] > 0


@pytest.mark.parametrize("mirrors", [False, True])
def test_embeddings_on_redis_are_cached_only_from_a_mirror(tmp_path, mirrors):
    with (
        new_store("redis", tmp_path) as store,
        serving("--store", store, *["--redis-mirror", "*"] * mirrors) as shop,
    ):
        shop.publish()
        for _ in range(2):
            if mirrors:
                shop.fill()
            change(shop)
            assert shop.check(range(ITEMS))[0] == 0
