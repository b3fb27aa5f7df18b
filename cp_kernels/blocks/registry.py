"""Choosing the block kernel for a call."""

import warnings
from collections import ChainMap
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from cp_kernels.blocks import chunked, cudnn, cudnn_varlen, order, proof, quantized, sdpa_flags, sparse
from cp_kernels.blocks.aten import cpu_flash, efficient
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import Kernel, KernelRequest
from cp_kernels.blocks.flash import kernel as flash
from cp_kernels.blocks.registered import Functions, RegisteredKernel, has_plain_blocks
from cp_kernels.blocks.triton import kernel as triton
from cp_kernels.profile.records import Profile, Shape

# What each value of `block=` stands for, best first.
FAMILIES: dict[str, tuple[Kernel, ...]] = {
    "cudnn": (cudnn_varlen.KERNEL, cudnn.KERNEL),
    "flash": flash.KERNELS,
    "native": (cpu_flash.KERNEL, efficient.KERNEL, chunked.KERNEL),
    "triton": (triton.KERNEL,),
}
NAMES = tuple(FAMILIES)
REGISTERED: dict[str, Functions] = dict(quantized.READY)  # only taken by name
ALL_NAMES = ChainMap[str, Any](REGISTERED, FAMILIES).keys()  # a view, so it has later ones too
# A profile's ranking holds for calls that differ from the timed one in these.
_NOT_TIMED = ("deterministic", "sdpa_flags", "sinks", "heads_per_kv")
# What runs in a kernel's place when blocks are chosen for each head.
_WITH_SPARSITY: dict[Kernel, Kernel] = {
    triton.KERNEL: triton.KERNEL,
    cpu_flash.KERNEL: sparse.CPU_FLASH,
    chunked.KERNEL: sparse.PLAIN,
}
_NO_SPARSITY = 'it takes no BlockMask, and no blocks that are chosen on the device; use block="auto" or "triton"'

_Faults = tuple[tuple[str, str], ...]  # kernels' names, each with what is wrong with it


class Choice(NamedTuple):
    kernel: Kernel
    passed_over: dict[str, str]  # why each kernel that would have come first did not


def choose_proven(name: str, request: KernelRequest, profile: Profile | None) -> Choice:
    """As `choose`, but "auto" passes over a kernel that fails its proof on this rank.

    No message depends on the kernel, so ranks whose proofs differ stay in step.
    """
    choice = choose(name, request, profile)
    faults: _Faults = ()
    while name == "auto" and (fault := proof.fault_of(choice.kernel, request)):
        faults += ((choice.kernel.name, f"it failed its proof: {fault}"),)
        choice = choose(name, request, profile, faults)
    return choice


@lru_cache(maxsize=256)
def choose(name: str, request: KernelRequest, profile: Profile | None = None, faults: _Faults = ()) -> Choice:
    """The first kernel for `block=name` that takes the call, and is not in `faults`. It runs none of them.

    A profile only puts some of the candidates first, so it cannot make a call wrong or refused.
    """
    if name in REGISTERED:
        return _choose_registered(name, request, profile)
    kernels = order.row_for(request).kernels if name == "auto" else FAMILIES[name]
    passed_over: dict[str, str] = {}
    for kernel in (*_ranked(kernels, request, profile), *kernels):
        reason = sdpa_flags.why_switched_off(kernel, request) if name == "auto" else None
        runs = _WITH_SPARSITY.get(kernel) if request.chosen else kernel
        reason = reason or (_NO_SPARSITY if runs is None else runs.why_not(request)) or dict(faults).get(kernel.name)
        if runs is not None and reason is None:
            return Choice(runs, passed_over)
        assert reason is not None
        passed_over[kernel.name] = reason
    # The last of a family is the one that needs nothing installed, so its reason is the one that matters.
    raise ValueError(f'block="{name}" cannot take this call: {passed_over[kernels[-1].name]}')


def _choose_registered(name: str, request: KernelRequest, profile: Profile | None) -> Choice:
    """With the kernel that `auto` would take for the blocks that it cannot express."""
    if reason := REGISTERED[name].why_not(request):
        raise ValueError(f'block="{name}" cannot take this call: {reason}')
    if not has_plain_blocks(request):
        return Choice(choose("auto", request, profile).kernel, {name: "it can express none of this call's blocks"})
    whole_steps = tuple((kernel.name, "it takes no single block") for kernel in triton.VARIANTS)
    built_in = choose("auto", request, profile, whole_steps).kernel
    assert isinstance(built_in, BlockwiseKernel)
    return Choice(RegisteredKernel(name, REGISTERED[name], built_in), {})


def contenders(request: KernelRequest) -> tuple[Kernel, ...]:
    """All that a profile can make `auto` take, in the order that it has without one."""
    return _with_variants(order.row_for(request).kernels)


def request_of(shape: Shape, device: torch.device) -> KernelRequest:
    return KernelRequest(
        device,
        getattr(torch, shape.dtype),
        shape.head_dim,
        shape.head_dim,
        causal=shape.causal,
        window=shape.window is not None,
        documents=shape.has_many_documents,
        key_mask="bool" if shape.padding else None,
        training=shape.training,
        heads_per_kv=shape.heads // shape.kv_heads,
    )


def trains_in_fp32(name: str, on_cpu: bool) -> bool:
    """Whether the kernels attend with fp32 queries when training, and get that unrounded output in backward.

    Backward subtracts out . dout from each key's v . dout. With few keys the two nearly cancel, and the rounding of
    `out` is what remains. A CPU's backward is in fp32 anyway; on a GPU this would double the saved output.
    """
    return on_cpu and name in ("auto", "native")


def _ranked(kernels: tuple[Kernel, ...], request: KernelRequest, profile: Profile | None) -> list[Kernel]:
    """Those of the kernels and their variants that the profile has timed on such a call, best first."""
    if profile is None:
        return []
    timed = request_of(profile.shape, request.device)
    if request._replace(**{fact: getattr(timed, fact) for fact in _NOT_TIMED}) != timed:
        return []
    names = [block.kernel.lower() for block in profile.blocks]
    known = {kernel.name.lower() for family in FAMILIES.values() for kernel in _with_variants(family)}
    if unknown := [name for name in names if name not in known]:
        message = f"the profile ranks kernels that this release lacks, which are skipped: {', '.join(unknown)}"
        warnings.warn(f"{message}. Run `cp-kernels tune` again.", RuntimeWarning, stacklevel=1)
    by_name = {kernel.name.lower(): kernel for kernel in _with_variants(kernels)}
    return [by_name[name] for name in names if name in by_name]


def _with_variants(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    return tuple(each for kernel in kernels for each in (triton.VARIANTS if kernel is triton.KERNEL else (kernel,)))
