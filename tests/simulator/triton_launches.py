"""Triton's driver and launches. The launchers see a GPU, and the interpreter runs what they launch.

The addresses of every load and store are checked, which the interpreter alone does not do.
"""

import inspect
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from cp_kernels.triton_kernels.runtime import INTERPRETED
from tests.simulator import driver, lines
from tests.simulator.memory import Scatter
from tests.simulator.timeline import TIMELINE, GpuFault


class Driver:
    def __init__(self, model):
        properties = {"multiprocessor_count": model.multi_processor_count}
        self.get_current_target = lambda: GPUTarget("cuda", 10 * model.major + model.minor, 32)
        self.utils = SimpleNamespace(get_device_properties=lambda gpu: properties)


def install(model):
    triton.runtime.driver.set_active(Driver(model))
    INTERPRETED.value = False

    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    interpret, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    touched = {}  # (allocation, whether it is written) -> a bool for each byte

    def launch(self, *args, **kwargs):
        TIMELINE.captured(lambda: launch(self, *args, **kwargs))
        touched.clear()
        INTERPRETED.value = True  # for the kernels' ways around the interpreter's faults in bf16
        try:
            with np.errstate(all="ignore"), lines.paused():
                interpret(self, *args, **kwargs)
        finally:
            INTERPRETED.value = False
        regions = {False: [], True: []}
        for (allocation, writing), flags in touched.items():
            regions[writing].append(Scatter(allocation.start, allocation.stop, flags.tobytes()))
        strides = _strides(dict(zip(inspect.signature(self.fn).parameters, args, strict=False)) | kwargs)
        TIMELINE.launch(f"triton::{self.fn.__name__}", driver.current_stream(), regions[False], regions[True], strides)

    def touch(pointers, mask, writing):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if not addresses.size:
            return
        size, first = max(pointers.get_element_ty().primitive_bitwidth // 8, 1), int(addresses.min())
        allocation = TIMELINE.memory.find(first)
        if allocation is None or addresses.max() + size > allocation.stop:
            TIMELINE.fault(message := f"a Triton kernel {'stores' if writing else 'loads'} out of bounds")
            raise GpuFault(message)  # at once, since it would corrupt this process
        if (allocation, writing) not in touched:
            touched[allocation, writing] = np.zeros(allocation.stop - allocation.start, dtype=bool)
        touched[allocation, writing][(addresses - allocation.start)[:, None] + np.arange(size)] = True

    def checked_load(self, pointers, mask, *args, **kwargs):
        touch(pointers, mask, writing=False)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        touch(pointers, mask, writing=True)
        return store(self, pointers, value, mask, *args, **kwargs)

    executor.__call__, builder.create_masked_load, builder.create_masked_store = launch, checked_load, checked_store
    # The memory is the host's already, and some kernels get bare addresses.
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None


def _strides(arguments):
    tensors = {name: x if isinstance(x, torch.Tensor) else getattr(x, "base", None) for name, x in arguments.items()}
    return {name: x.stride() for name, x in tensors.items() if isinstance(x, torch.Tensor)}
