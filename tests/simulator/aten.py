"""aten's CUDA kernels: each is its CPU kernel, on tensors that are relabelled as the CPU's for as long as it runs.

So a tensor on a simulated GPU is a plain `torch.Tensor`, with real views, addresses and autograd, and no mode is on.
"""

from contextlib import contextmanager, nullcontext
from functools import cache, partial, partialmethod
from numbers import Number
from typing import NamedTuple

import torch

from tests.simulator import driver, lines
from tests.simulator.memory import poison
from tests.simulator.timeline import TIMELINE

aten = torch.ops.aten

_UNINITIALIZED = ("aten::empty.memory_format", "aten::empty_strided")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
_MAY_BE_ON_THE_HOST = ("indices",)  # beside any tensor of no dims


class Signature(NamedTuple):
    names: list
    tensors: set
    written: set
    is_kernel: bool  # and not a view, or an allocation
    syncs: bool  # its result is a number on the host, or has a shape that depends on values
    draws: bool


def install(vendor_kernels):
    """`vendor_kernels` are by their ops' names. The result must be kept alive."""
    library = torch.library.Library("aten", "IMPL")
    special = {"aten::copy_": _copy, "aten::record_stream": _record_stream, **vendor_kernels}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name in special:
            library.impl(name, special[name], "CUDA")
        elif name.startswith("aten::") and any(has_kernel(name, key) for key in ("CPU", "CUDA")):
            library.impl(name, partial(_cpu_kernel, name), "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", _unfused_attention, key)
    torch.UntypedStorage.clone = partialmethod(_clone_storage, clone=torch.UntypedStorage.clone)  # for `copy.deepcopy`
    return library


@cache
def op_named(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [x for each in value for x in tensors_in(each)] if isinstance(value, list | tuple) else []


@contextmanager
def on_the_host(tensors):
    """Inside, these are CPU tensors, and no mode or autograd sees what is done with them."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        gpus = [x.get_device() if x.is_cuda else -1 for x in tensors]
        driver.relabel(tensors, -1)
        try:
            yield
        finally:
            for tensor, gpu in zip(tensors, gpus, strict=True):
                driver.relabel([tensor], gpu)


def run_kernel(name, compute, arguments, written=(), gpu=None, launches=True):
    """Run `compute()` as one kernel on the current stream, and return its results as that GPU's.

    `arguments` are what it uses, by name, and `written` names those that it changes.
    """
    given = [(key, x) for key, value in arguments.items() for x in tensors_in(value)]
    on_gpu = [x for _, x in given if x.is_cuda]
    gpu = on_gpu[0].get_device() if gpu is None else gpu
    for key, x in given:
        if x.get_device() != gpu and (x.is_cuda or (x.ndim and key not in _MAY_BE_ON_THE_HOST)):
            raise RuntimeError(f"Expected all tensors to be on the same device: {name} got cuda:{gpu} and {x.device}")
    with on_the_host([*on_gpu, *(x for x in arguments.values() if isinstance(x, torch.UntypedStorage))]):
        result = compute()
    results, stream = tensors_in(result), driver.current_stream(gpu)
    driver.relabel(results, gpu)
    changed = [*results, *(x for key, x in given if key in written)]
    for tensor in changed:
        TIMELINE.allocate(tensor.untyped_storage(), stream)
    if launches:
        TIMELINE.launch_on(name, stream, on_gpu, changed, {key: x.stride() for key, x in given})
        TIMELINE.captured(partial(_repeat, compute, on_gpu, results))
    return result


def _repeat(compute, arguments, results):
    with on_the_host([*arguments, *results]):
        for kept, new in zip(results, tensors_in(compute()), strict=True):
            kept.copy_(new)


@cache
def _signature(name):
    op = op_named(name)
    arguments = op._schema.arguments
    return Signature(
        names=[argument.name for argument in arguments],
        tensors={argument.name for argument in arguments if isinstance(argument.type, torch.TensorType)},
        written={argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write},
        is_kernel=not (op.is_view or torch.Tag.inplace_view in op.tags or name in _UNINITIALIZED),
        syncs=torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags,
        draws=torch.Tag.nondeterministic_seeded in op.tags,
    )


@lines.paused()
def _cpu_kernel(name, *args, **kwargs):
    signature, gpu = _signature(name), None
    if kwargs.get("device") is not None:
        gpu, kwargs["device"] = driver.current_stream(kwargs["device"].index)[0], torch.device("cpu")
    args = [_as_tensor(x) if key in signature.tensors else x for key, x in zip(signature.names, args, strict=False)]
    arguments = dict(zip(signature.names, args, strict=False)) | kwargs
    op = partial(_summed_in_fp32, op_named(name)) if name in _PRODUCTS else op_named(name)
    compute = partial(op, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        if signature.draws or signature.syncs:
            gpu = next(x.get_device() for x in tensors_in(list(arguments.values())) if x.is_cuda)
        with _drawing_on(gpu) if signature.draws else nullcontext():
            result = run_kernel(name, compute, arguments, signature.written, gpu, signature.is_kernel)
        if name in _UNINITIALIZED:
            poison(result.untyped_storage())
        if _waits_for_values(signature, arguments):
            TIMELINE.synchronize_current(name, gpu)
    return result


def _summed_in_fp32(op, *matrices, **factors):
    """As tensor cores do. Most CPUs are also far slower in 16 bits."""
    if {x.dtype for x in matrices} not in ({torch.float16}, {torch.bfloat16}):
        return op(*matrices, **factors)
    return op(*(x.float() for x in matrices), **factors).to(matrices[0].dtype)


def _as_tensor(x):
    """A number that stood for a tensor reaches Python as a number, which not every op takes back."""
    if not isinstance(x, Number):
        return x
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(x))
    tensor = torch.tensor(x, dtype=dtype, device="cpu")
    driver.library().mark_as_number(tensor._cdata)
    return tensor


def _waits_for_values(signature, arguments):
    if signature.syncs and "indices" in arguments:
        return any(x.dtype == torch.bool or x.is_cpu for x in tensors_in(arguments["indices"]))
    return signature.syncs and arguments.get("output_size") is None


@contextmanager
def _drawing_on(gpu):
    """The CPU's kernel draws from that GPU's generator."""
    generator, host_state = torch.cuda.default_generators[gpu], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _copy(target, source, non_blocking=False):
    """A copy to or from the host makes it wait, unless that is not asked for and its memory is pinned."""
    with torch._C.DisableTorchFunction():
        source = _as_tensor(source)
        sides = [x for x in (target, source) if x.is_cuda]
        host = next((x for x in (target, source) if not x.is_cuda), None)
        runs_ahead = host is None or (non_blocking and host.is_pinned())
        arrives_late = runs_ahead and host is target
        with on_the_host(sides):
            if arrives_late:
                write = partial(target.copy_, source.detach().clone())
                target.fill_(torch.nan if target.is_floating_point() else 1)
            else:
                target.copy_(source)
        TIMELINE.captured(partial(_repeat, partial(target.copy_, source), sides, [target]))
        for side in sides:
            stream, access = driver.current_stream(side.get_device()), "writes" if side is target else "reads"
            time = TIMELINE.launch_on("aten::copy_", stream, **{access: [side]})
        if arrives_late:
            TIMELINE.download(stream, time, torch.no_grad()(write))
        elif not runs_ahead and target.numel():
            TIMELINE.synchronize_current("a copy between the host and the GPU", stream[0])
    return target


def _unfused_attention(query, key, value, mask=None, *args, **kwargs):
    """A CUDA build of torch would ask the driver which of its kernels to take."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **kwargs)[0]


def _clone_storage(storage, clone):
    if not storage.is_cuda:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _record_stream(tensor, stream):
    TIMELINE.record_stream(tensor, (stream.device_index, stream.stream_id))
