"""Record which of the package's lines the simulated ranks run, for `tests/simulated/test_gpu_lines.py`."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

import cp_kernels

FOLDER = "CP_KERNELS_TEST_LINES"  # the variable that names where each rank writes its lines
PACKAGE = Path(cp_kernels.__file__).parent


@contextmanager
def recording():
    if FOLDER not in os.environ:
        yield
        return
    lines, prefix = set(), f"{PACKAGE}{os.sep}"

    def on_line(frame, event, _):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(prefix) else None)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's threads would not be traced
            yield
    finally:
        sys.settrace(None)
        Path(os.environ[FOLDER], f"{os.getpid()}.json").write_text(json.dumps(list(lines)))


@contextmanager
def paused():
    """For code that is not the package's, and that tracing would slow."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


def recorded(folder):
    """(path, line) of all ranks."""
    return {(Path(file), line) for path in folder.glob("*.json") for file, line in json.loads(path.read_text())}
