"""The manual against the programs: its links, flags and metrics."""

import re
import subprocess

import pytest
from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
SOURCES = ("client/*/", "core/", "deploy/", "examples/", "proto/", "scripts/", "server/")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_pages_that_the_sources_name_exist():
    files = [file for folder in SOURCES for file in ROOT.glob(f"{folder}**/*") if file.is_file()]
    pattern = re.compile(rb"(?<![\w/])docs/[\w/-]+\.md")
    named = {name.decode() for file in files for name in pattern.findall(file.read_bytes())}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_manual_lists_just_the_servers_flags():
    usage = subprocess.check_output([ROOT / "build/bin/tensorops-server", "--help"], text=True)
    flags = set(re.findall(r"--[a-z-]+", usage)) - {"--help", "--version"}
    pages = prose(ROOT / "docs/configuration.md") + prose(ROOT / "docs/redis.md")
    assert set(re.findall(r"`(--[a-z-]+)", pages)) == flags


def test_the_manual_lists_just_the_servers_metrics():
    source = (ROOT / "server/metrics/metrics.cc").read_text()
    served = set(re.findall(r'(?:(?:gauge|counter|NewFamily)\(|Build\w+\(\),)\s*"(\w+)"', source))
    section = prose(ROOT / "docs/operations.md").split("\n## Metrics\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(first_cells))) == served != set()
