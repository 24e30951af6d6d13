"""How the GPU bundle's `run` chooses, limits and reports stages, with scripts for its programs."""

import os
import shutil
import subprocess

import pytest
from harness import ROOT

PASSING = {
    "offload_test": "echo '[  PASSED  ] 1 test'",
    "ops_test": "true",
    "gpu_bench": 'echo figures >"$2"',
    "python": "true",
    "compute-sanitizer": "echo '[  PASSED  ] 1 test'",
}


@pytest.fixture
def run(tmp_path):
    """Gives the exit status, the stages that began, and the lines of the summary."""

    def run(*arguments, **programs):
        (tmp_path / "bin").mkdir()
        for name, script in (PASSING | programs).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        command = shutil.copy(ROOT / "scripts/lib/gpu-bundle.sh", tmp_path / "run")
        environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHON": "python"}
        result = subprocess.run(
            ["bash", command, *arguments], env=environment, stdout=subprocess.PIPE, text=True
        )
        log, _, summary = result.stdout.partition("=== summary")
        stages = [line[4:] for line in log.splitlines() if line.startswith("=== ")]
        return result.returncode, stages, [line.strip() for line in summary.splitlines()[1:]]

    return run


def test_parity_comes_first_and_a_stage_brings_what_it_needs(run):
    status, stages, _ = run("sanitizer", "pytorch")
    assert (status, stages) == (0, ["parity", "benchmark", "pytorch", "sanitizer"])


def test_a_missed_target_is_no_failure(run):
    status, _, summary = run("benchmark", gpu_bench="exit 2")
    assert status == 0
    assert summary == [
        *("Correctness", "parity: passed", "benchmark: passed"),
        *("Speed", "benchmark: missed a target"),
    ]


@pytest.mark.parametrize(
    ("program", "stage"),
    [("offload_test", "parity"), ("ops_test", "parity"), ("gpu_bench", "benchmark")],
)
def test_a_wrong_result_fails_and_later_stages_still_run(run, program, stage):
    status, _, summary = run("benchmark", "sanitizer", **{program: "exit 1"})
    assert status == 1
    assert {f"{stage}: FAILED", "sanitizer: passed"} <= set(summary)


def test_a_stage_that_hangs_is_ended_and_reported(run):
    status, _, summary = run("--seconds", "1", "benchmark", offload_test="sleep 600")
    assert status == 3
    assert summary[:3] == ["Correctness", "parity: out of time", "benchmark: out of time"]


def test_an_unknown_stage_runs_nothing(run):
    assert run("speed") == (2, [], [])
