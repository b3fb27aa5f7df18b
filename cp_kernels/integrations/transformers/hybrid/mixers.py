"""A hybrid model's mixers: short convolutions, gated delta nets and Mamba-2.

A mixer's stock forward runs on this rank's tokens, but finds `Recurrences`' functions under the names of
transformers' shared ones. No class or module of transformers is changed.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from cp_kernels.integrations.transformers import compat
from cp_kernels.integrations.transformers.architecture import CONVOLUTIONS, mixers, names_used_by
from cp_kernels.integrations.transformers.batch import KEYWORD, Batch
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES
from cp_kernels.integrations.transformers.hybrid.recurrences import RECURRENCES, Recurrences
from cp_kernels.integrations.transformers.state import split_batch
from cp_kernels.model.compat import around_forward, innermost_forward
from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor import Wrapper

_FUSED = "mamba2_split_conv1d_scan_combined"
_FOR_DECODING = (
    "causal_conv1d_update",
    "mamba2_selective_state_update",
    "recurrent_kimi_delta_attention",
    "torch_recurrent_gated_delta_rule",
)
_KNOWN = {*CONVOLUTIONS, *RECURRENCES, *_FOR_DECODING, _FUSED, "apply_mask_to_padding_states"}
_NOT_PASSED = (*CACHE_NAMES, "cache_params", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", KEYWORD)


def why_not(mixer: nn.Module) -> str | None:
    names, namespace = names_used_by(mixer), _namespace(mixer)
    convolving = [child for child in mixer.children() if any(isinstance(each, nn.Conv1d) for each in child.modules())]
    if len(convolving) != 1:
        return f"has {len(convolving)} convolutions, where one can be split"
    called = [name for name in sorted(names) if callable(namespace.get(name)) and not inspect.isclass(namespace[name])]
    if unknown := [name for name in called if name not in _KNOWN]:
        return f"calls {unknown[0]}, which is none of the convolutions and recurrences that can be split"
    if hasattr(mixer, "A_log") and names.isdisjoint(RECURRENCES):
        return "has a recurrence of its own"
    return None


def place_mixers(decoder: nn.Module, placed: Patches) -> None:
    """Put the split in front of each mixer's forward."""
    for mixer in mixers(decoder):
        around_forward(mixer, placed, partial(_forward, mixer))


def _forward(mixer: nn.Module, previous: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    batch, hidden = kwargs.get(KEYWORD), args[0] if args else kwargs["hidden_states"]
    whole = batch or split_batch()
    if (
        whole is not None
        and whole.like is not None
        and (isinstance(hidden, Wrapper) or hidden.shape[1] == whole.length > whole.sharding.local_length)
    ):
        return _run_whole(mixer, previous, whole, args, kwargs)
    if batch is not None:
        return _run_sharded(mixer, previous, batch, args, kwargs)
    if split_batch() is not None:
        raise NotImplementedError(
            f"{type(mixer).__name__} would mix only this rank's tokens, since its layer does not hand it the model's "
            "keyword arguments. A newer transformers may; or run the model without parallelize"
        )
    return previous(*args, **kwargs)


def _run_whole(
    mixer: nn.Module, previous: Callable[..., Any], batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """With unknown code inside, it runs on sharded tensors, and its convolution gathers them."""
    if batch.document_masks:
        raise NotImplementedError(
            f"{type(mixer).__name__} has a hook or an adapter inside that may read positions, and cannot then keep "
            "packed documents apart. Put the hook on the layer or on the mixer itself, or pass one document a row"
        )
    return previous(*args, **kwargs)


@torch.compiler.disable
def _run_sharded(
    mixer: nn.Module, previous: Callable[..., Any], batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    stock, names = type(mixer).forward, names_used_by(mixer)
    if getattr(innermost_forward(previous), "__func__", None) is not stock:
        _warn_bypassed(mixer, "replaced forward")
    parameters = list(inspect.unwrap(stock).__code__.co_varnames[1:])
    inputs = {**dict(zip(parameters, args, strict=False)), **kwargs}
    cache = next((inputs[name] for name in (*CACHE_NAMES, "cache_params") if inputs.get(name) is not None), None)
    inputs = {name: value for name, value in inputs.items() if name not in _NOT_PASSED}
    if "attention_mask" in parameters:
        inputs["attention_mask"] = None if batch.padding is None else batch.split(batch.padding)
    recurrences = Recurrences(mixer, _namespace(mixer), batch, cache, has_recurrence=not names.isdisjoint(RECURRENCES))
    functions = {**recurrences.functions(), _FUSED: partial(_decline, mixer)}
    output = compat.with_globals(stock, functions)(mixer, **inputs)
    if not recurrences.has_run:
        raise RuntimeError(
            f"{type(mixer).__name__} mixed only this rank's tokens, since it did not call transformers' shared "
            "functions. Remove the patch on its class, or call the model inside cp_kernels.unsharded(model)"
        )
    return output


def _decline(mixer: nn.Module, *args: Any, **kwargs: Any) -> None:
    """This kernel goes on to the output projection, which needs all heads. None makes the mixer take its steps."""
    if "mamba_ssm" in sys.modules:
        _warn_bypassed(mixer, "fused kernel for convolution, scan and projection")


def _warn_bypassed(mixer: nn.Module, what: str) -> None:
    warnings.warn(
        f"{type(mixer).__name__}'s {what} is bypassed, since it would see only this rank's tokens. The stock forward "
        "runs instead, with the separate convolution and recurrence kernels if they are installed",
        stacklevel=1,
    )


def _namespace(mixer: nn.Module) -> dict[str, Any]:
    return inspect.unwrap(type(mixer).forward).__globals__
