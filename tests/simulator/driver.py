"""Build and load device.cpp, which gives this process's torch the device type "cuda"."""

import ctypes
import hashlib
import subprocess
import tempfile
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("device.cpp")
_BUILDS = Path(__file__).parents[2] / "build" / "simulator"


class Callbacks(ctypes.Structure):
    _fields_ = (
        ("record_event", CFUNCTYPE(None, c_void_p, c_int, c_int64)),
        ("wait_event", CFUNCTYPE(None, c_void_p, c_int, c_int64)),
        ("synchronize_event", CFUNCTYPE(None, c_void_p)),
        ("synchronize_stream", CFUNCTYPE(None, c_int, c_int64)),
        ("synchronize_device", CFUNCTYPE(None, c_int)),
    )


def built(name, sources, compile_into):
    """The path of a library, compiled once for these sources and this torch. `compile_into` takes a folder."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + torch.__version__.encode()).hexdigest()
    path = _BUILDS / f"{name}-{digest[:16]}.so"
    if not path.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILDS) as folder:  # another of pytest's workers may be building it too
            compile_into(folder)
            Path(folder, name).replace(path)
    return path


def build():
    root = Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-DNDEBUG", f"-I{root}/include", f"-L{root}/lib", _SOURCE]
    command += ["-lc10", "-ltorch_cpu", "-o", "device"]
    return built("device", [_SOURCE], lambda folder: subprocess.run(command, cwd=folder, check=True))


@cache
def library():
    loaded = ctypes.PyDLL(str(build()))
    loaded.relabel_tensor.argtypes = loaded.relabel_storage.argtypes = (c_void_p, c_int)
    loaded.set_stream.argtypes = (c_int, c_int64)
    loaded.mark_as_number.argtypes, loaded.get_stream.restype = (c_void_p,), c_int64
    return loaded


def install(timeline):
    """Send torch's events and waits to the timeline."""
    library().callbacks = Callbacks(*(kind(getattr(timeline, name)) for name, kind in Callbacks._fields_))
    library().install(ctypes.byref(library().callbacks))


def current_stream(gpu=None):
    """(GPU, id) of this thread's stream on that GPU, or on its current one. A default stream has the id 0."""
    gpu = library().get_device() if gpu is None else gpu
    return gpu, library().get_stream(gpu)


def relabel(tensors, gpu):
    """Say that these tensors or storages are on that GPU, or for -1 on the CPU."""
    for x in tensors:
        (library().relabel_tensor if isinstance(x, torch.Tensor) else library().relabel_storage)(x._cdata, gpu)
