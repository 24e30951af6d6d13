"""A small table of films, and a pipeline that gives back what it stores."""

import numpy as np
import tensorops
from harness import assert_same

FILMS = {
    "film": [10, 20, 30],
    "price": [1.5, 2.0, 3.25],
    "title": ["Amélie", "Heat, 1995", 'The "Fly"'],
    "tags": [[1, 2], [], [4, 5, 6]],
    "cast": [["O'Neil"], ["De Niro", "Pacino"], []],
}
PAD = {"tags": (3, 0), "cast": (2, "")}
SPECS = {
    "price": (np.float32, [-1]),
    "title": (str, [-1]),
    "tags": (np.int32, [-1, 3]),
    "cast": (str, [-1, 2]),
}


def film_pipeline(defaults=None):
    pipeline = tensorops.Pipeline()
    key = pipeline.input("film", np.int64, [-1])
    for name, spec in SPECS.items():
        default = (defaults or {}).get(name)
        value = pipeline.stored_input(name, *spec, table="films", key=key, default_value=default)
        pipeline.output(name, value)
    return pipeline


def read_films(client, ids=(30, 10)):
    return client.run_pipeline("films", {"film": list(ids)}).outputs


def assert_films(client):
    rows = read_films(client, [30, 10, 20])
    assert_same(rows["price"], np.float32([3.25, 1.5, 2]))
    assert_same(rows["tags"], np.int32([[4, 5, 6], [1, 2, 0], [0, 0, 0]]))
    assert rows["title"].tolist() == [b'The "Fly"', "Amélie".encode(), b"Heat, 1995"]
    assert rows["cast"].tolist() == [[b"", b""], [b"O'Neil", b""], [b"De Niro", b"Pacino"]]
