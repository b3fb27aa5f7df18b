"""Every line of the package that only a GPU reaches runs in this folder's tests, or is listed here with its reason."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from tests.simulated.gpu_statements import gpu_statements
from tests.simulator import lines

HERE = Path(__file__).parent
# They add no line, and the first two are long.
LEFT_OUT = ("test_bench.py", "test_demo.py", "test_simulator.py", Path(__file__).name)

# By function: how many of its GPU statements do not run, and why.
NOT_RUN = {
    "_Scorer._run": (1, "It seeds the GPU for a rollout of TRL's GRPO trainer, whose whole loop is too slow here."),
    "_average": (1, "FSDP2 resizes storages, which a CPU build of torch cannot do for a GPU's."),
    "suits_a_graph": (1, "Only the compiler reads it, as it does in test_graphs.py."),
    "_empty_like.allocate": (2, "It runs in test_graphs.py, on a thread that is not traced."),
}

SAMPLE = """
def forward(x):
    y = x + 1
    if x.is_cuda and y:
        fast(x)  # GPU
    elif x.is_cuda or y:
        shared(x)
    if x.device.type != "cuda":
        return shared(x)
    with open(x):  # GPU
        return shared(  # GPU
            x
        )

def fast(x):
    '''Only a GPU gets here.'''
    return x  # GPU

def shared(x):
    if torch.cuda.device_count():
        torch.cuda.synchronize()  # GPU
"""


def files_to_trace():
    return [path for path in sorted(HERE.glob("test_*.py")) if path.name not in LEFT_OUT]


def not_run(package, ran):
    """The GPU statements that have no line in `ran`, by function."""
    found = defaultdict(list)
    for statement in gpu_statements(package):
        if ran.isdisjoint((statement.path, line) for line in statement.lines):
            found[statement.function].append(f"{statement.path.relative_to(package)}:{statement.lines[0]}")
    return found


def test_gpu_statements_are_told_from_the_others(tmp_path):
    (path := tmp_path / "sample.py").write_text(SAMPLE)
    marked = [number for number, line in enumerate(SAMPLE.splitlines(), 1) if line.endswith("# GPU")]
    assert [statement.lines[0] for statement in gpu_statements(tmp_path)] == marked
    assert not_run(tmp_path, {(path, number) for number in marked[:-1]}) == {"shared": [f"sample.py:{marked[-1]}"]}


@pytest.mark.extended
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
def test_every_gpu_line_runs_or_is_listed(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", *files_to_trace()]
    environment = os.environ | {lines.FOLDER: str(tmp_path)}
    assert subprocess.run(command, cwd=HERE.parents[1], env=environment).returncode == 0, "see the captured output"

    missed = not_run(lines.PACKAGE, lines.recorded(tmp_path))
    counts = {function: count for function, (count, _reason) in NOT_RUN.items()}
    wrong = {name: missed[name] for name in {*missed, *counts} if len(missed[name]) != counts.get(name)}
    assert not wrong, "run these on a simulated GPU, or bring NOT_RUN up to date"
