"""A value in brackets reaches the command as it was typed."""

import json

import pytest
from harness import command, real_server


@pytest.fixture(scope="module")
def address():
    with real_server() as address:
        yield address


@pytest.mark.parametrize("text", ["[11]", "[[11]]", "[[1122]]", "[[[11]]]", "[[]]"])
def test_an_argument_keeps_its_values_and_shape(address, text):
    printed = command(address, "shuffle", text, "--seed", "1,2", "-f", "json")
    assert json.loads(printed) == json.loads(text)


@pytest.mark.parametrize("option", [["--default", "[[77]]"], ["--default=[[77]]"]])
def test_so_does_an_option(address, option):
    name = f"m{len(option)}"
    command(address, "map", "create", name, "--key-type", "int64", "--value-type", "int64[1,1]")
    printed = command(address, "map", "lookup", name, "[5]", *option, "-f", "json")
    assert json.loads(printed) == [[[77]]]
