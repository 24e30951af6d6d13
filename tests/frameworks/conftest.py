"""Tests against the frameworks themselves. scripts/check-frameworks runs them."""

import os

import pytest
import tensorops
from harness import real_server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="module")
def address():
    with real_server() as address:
        yield address


@pytest.fixture
def client(address):
    with tensorops.Client(address) as client:
        yield client
