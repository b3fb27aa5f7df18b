"""The bindings under `torch.cuda`. Its own Python runs on them, as it does on a driver."""

from types import SimpleNamespace
from typing import NamedTuple

import torch

from tests.simulator import driver
from tests.simulator.timeline import TIMELINE

GPU_COUNT = 8  # `kGpus` in device.cpp
_CUDA = 1  # c10's number for the device type


class Model(NamedTuple):
    """The fields of `torch.cuda.get_device_properties` that differ."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int


MODELS = {
    "A100": Model("NVIDIA A100-SXM4-80GB", 8, 0, 108, 80 << 30, 40 << 20),
    "H100": Model("NVIDIA H100 80GB HBM3", 9, 0, 132, 80 << 30, 50 << 20),
    "B200": Model("NVIDIA B200", 10, 0, 148, 180 << 30, 126 << 20),
}


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **fields):
        if fields:
            return super().__new__(cls, **fields)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))


class Event:
    """Not a subclass, since `torch.Event.elapsed_time` takes none."""

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return torch.Event("cuda", enable_timing=enable_timing)


class _GeneratorType(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(metaclass=_GeneratorType):
    """Every device's is the CPU's, since those kernels draw."""

    def __new__(cls, device="cpu"):
        return torch._C.Generator()


def install(model):
    library = driver.library()

    def exchange_device(gpu):
        previous = library.get_device()
        library.set_device(gpu)
        return -1 if gpu < 0 else previous

    def set_stream(stream_id, device_index, device_type):
        library.set_device(device_index)
        library.set_stream(device_index, stream_id)

    def initialize():
        torch.cuda._initialized = True

    bindings = {
        "_cuda_getDeviceCount": lambda: GPU_COUNT,
        "_cuda_getDevice": lambda: library.get_device(),
        "_cuda_setDevice": lambda gpu: (initialize(), library.set_device(gpu)),
        "_cuda_getCurrentStream": lambda gpu: (library.get_stream(gpu), gpu, _CUDA),
        "_cuda_getDefaultStream": lambda gpu: (0, gpu, _CUDA),
        "_cuda_getCurrentRawStream": lambda gpu: library.get_stream(gpu),  # the compiler hashes these
        "_cuda_setStream": set_stream,
        "_cuda_synchronize": lambda: TIMELINE.synchronize_device(library.get_device()),
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_emptyCache": lambda: None,
    }
    vars(torch._C).update(bindings)
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: GPU_COUNT,
        _lazy_init=initialize,
        _lazy_call=lambda function, **_: function(),
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda gpu: exchange_device(gpu),
        _get_device_properties=lambda gpu: SimpleNamespace(**model._asdict()),
        is_current_stream_capturing=lambda: TIMELINE.graph is not None,
        default_generators=tuple(torch.Generator().manual_seed(0) for _ in range(GPU_COUNT)),
        Stream=Stream,
        Event=Event,
    )
    vars(torch.cuda.random).update(_lazy_init=initialize, _lazy_call=torch.cuda._lazy_call)
    vars(torch.cuda.random).update(device_count=torch.cuda.device_count)
    torch.Generator, torch.version.cuda = Generator, "13.0"
