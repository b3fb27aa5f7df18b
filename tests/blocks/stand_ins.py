"""CPU stand-ins for the GPU vendors' kernels. They compute real attention, with each vendor's quirks and failures."""

import inspect
import math
import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.library import _scoped_library
from torch.torch_version import TorchVersion

from cp_kernels.blocks import compat, cudnn_faults, proof, registry, vendor
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.blocks.flash import libraries
from cp_kernels.runtime import programs
from tests.blocks.flash_signatures import RELEASES

NAMES = ["cudnn", "efficient", "torch flash", *RELEASES]
LARGEST_OFFSET = 2**31 - 1  # of the memory-efficient kernel


class Call(NamedTuple):
    function: object
    backward: bool
    pairs: int  # over the batch and the heads: those in the causal triangle or the window, masked or not
    masked: bool  # it had a bias
    shapes: tuple  # with the strides and the integer arguments, as cuDNN looks up its plan


_computed = []  # by the call in progress


def block_name(name):
    return {"cudnn": "cudnn", "efficient": "native"}.get(name, "flash")


@contextmanager
def on_machine(cudnn_version=92000, capability=(9, 0), rocm=False, torch_version="2.13.0"):
    """What torch reports of itself, the GPU and its libraries. The stand-ins have that machine's faults."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=capability))
        stack.enter_context(mock.patch("torch.backends.cudnn.version", return_value=cudnn_version))
        stack.enter_context(mock.patch("torch.__version__", TorchVersion(torch_version)))
        stack.enter_context(mock.patch("torch.version.hip", "7.0" if rocm else None))
        if TorchVersion(torch_version) >= "2.15":
            enables = capability[0] in (9, 10) and not rocm
            stack.enter_context(mock.patch.object(compat, "torch_enables_cudnn_varlen", return_value=enables))
        stack.callback(_forget_choices)
        _forget_choices()
        yield


@contextmanager
def standing_in(name, **machine):
    """Make the adapter of that name take CPU tensors. Yields the list of the stand-in's calls."""
    calls = []

    def counted(function):
        def call(*args, **kwargs):
            _computed.clear()
            result = function(*args, **kwargs)
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            shapes = tuple((tuple(x.shape), x.stride()) for x in tensors)
            shapes += tuple(x for x in args if isinstance(x, int))
            pairs, masked, backward = zip(*_computed, strict=True)
            calls.append(Call(function, backward[0], sum(pairs), any(masked), shapes))
            return result

        return call

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(vendor, "why_not_gpu", return_value=None))
        stack.enter_context(mock.patch.object(vendor, "why_torch_declines", return_value=None))
        stack.enter_context(mock.patch.object(cpu_flash.KERNEL, "why_not", return_value="a stand-in comes first"))
        stack.enter_context(mock.patch.object(registry, "trains_in_fp32", return_value=False))
        stack.enter_context(on_machine(**machine))
        modules = {package.module_name: None for package in libraries.BEST_FIRST[:-1]}
        if name in RELEASES:
            module, functions = RELEASES[name]
            modules[module] = SimpleNamespace(
                **{
                    key: _with_signature(counted(_package_function(module, key)), text)
                    for key, text in functions.items()
                }
            )
        else:
            library = stack.enter_context(_scoped_library("aten", "IMPL"))
            for op, function in _ATEN[name].items():
                library.impl(op, counted(function), "CPU")
        stack.enter_context(mock.patch.object(libraries, "import_module", lambda name: _module(modules, name)))
        yield calls


def _module(modules, name):
    if modules[name] is None:
        raise ModuleNotFoundError(name)
    return modules[name]


def _forget_choices():
    programs.forget()
    proof._faults.clear()
    cudnn_faults.fault_on.cache_clear()
    for library in libraries.BEST_FIRST:
        vars(library).pop("module", None)


def _check_inputs(*tensors, dtypes=(torch.float16, torch.bfloat16)):
    for x in tensors:
        assert x.dtype in dtypes, f"no kernel for {x.dtype}"
        assert x.numel(), "an empty tensor"
        assert x.stride(-1) == 1 and x.shape[-1] % 8 == 0, "heads must be dense, and a multiple of 8"
        assert all(n * x.element_size() % 16 == 0 for n in (x.storage_offset(), *x.stride()[:-1])), "misaligned"


def _check_bias(bias, query, key):
    if bias is not None:
        assert bias.dtype == query.dtype and bias.ndim == 4 and bias.shape[3] == key.shape[2], "a bad bias"
        assert bias.stride(3) == 1 and all(stride % 8 == 0 for stride in bias.stride()[:3]), "a misaligned bias"


def _scores(q, k, scale, backward, bias=None, visible=None, softcap=None):
    """All tensors here are (batch, heads, tokens, dim)."""
    pairs = q.shape[2] * k.shape[2] if visible is None else int(visible.sum())
    _computed.append((pairs * q.shape[0] * q.shape[1], bias is not None, backward))
    raw = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT * scale
    raw = softcap * torch.tanh(raw / softcap) if softcap else raw
    scores = raw if bias is None else raw + bias
    return raw, scores if visible is None else scores.masked_fill(~visible, -torch.inf)


def _forward(q, k, v, scale, empty_out, empty_lse, **masks):
    _, scores = _scores(q, k, scale, False, **masks)
    lse = scores.logsumexp(dim=-1)
    out = scores.softmax(dim=-1) @ v.float().repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    empty = lse == -torch.inf
    return out.masked_fill(empty[..., None], empty_out).to(q.dtype), lse.masked_fill(empty, empty_lse)


def _backward(dout, q, k, v, out, lse, scale, **masks):
    assert lse.dtype == torch.float32 and not lse.isneginf().any(), "an lse of -inf gives NaN"
    raw, scores = _scores(q, k, scale, True, **masks)
    per_kv, dout = q.shape[1] // k.shape[1], dout.float()
    weights = (scores - lse[..., None]).exp()
    dscores = weights * (dout @ v.float().repeat_interleave(per_kv, 1).mT - (out * dout).sum(-1, keepdim=True)) * scale
    if masks.get("softcap"):
        dscores = dscores * (1 - (raw / masks["softcap"]) ** 2)
    dk, dv = (x.unflatten(1, (-1, per_kv)).sum(2) for x in (dscores.mT @ q.float(), weights.mT @ dout))
    return [x.to(q.dtype) for x in (dscores @ k.float().repeat_interleave(per_kv, 1), dk, dv)]


def _top_left(q, k, causal):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if causal else None


def _is_ragged(q, k, v, bias):
    """Whether torch makes a variable-length call of a dense one."""
    by_token = all(x.transpose(1, 2).is_contiguous() for x in (q, k, v))
    return os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1" and bias is None and by_token


def _cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    _check_inputs(q, k, v)
    _check_bias(bias, q, k)
    assert k.shape[2] > 1, "cuDNN rejects one key"
    out, lse = _forward(q, k, v, scale, torch.nan, torch.nan, bias=bias, visible=_top_left(q, k, causal))
    in_query_layout = torch.empty_like(q[..., :1].expand(out.shape)) if out.shape != q.shape else torch.empty_like(q)
    seed = torch.empty((), dtype=torch.int64)
    lse = lse.mT.contiguous().mT if _is_ragged(q, k, v, bias) else lse
    return in_query_layout.copy_(out), lse[..., None], None, None, q.shape[2], k.shape[2], seed, seed, None


def _cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    assert out.stride() == dout.stride(), "out and dout must have the same strides"
    if _is_ragged(q, k, v, bias):  # a batch row starts after the tokens of those before it
        lse = lse.as_strided(lse.shape, (max_q * lse.stride(2), *lse.stride()[1:])).contiguous()
    assert out.transpose(1, 2).is_contiguous() and lse.is_contiguous(), "a cached plan has other strides"
    assert lse.shape == (*q.shape[:3], 1) and (max_q, max_k) == (q.shape[2], k.shape[2])
    _check_inputs(dout, q, k, v, out)
    _check_bias(bias, q, k)
    gradients = _backward(dout, q, k, v, out, lse[..., 0], scale, bias=bias, visible=_top_left(q, k, causal))
    _spoil_as_cudnn_does(*gradients, lse, only_causal=causal and bias is None)
    return tuple(torch.empty_like(x).copy_(gradient) for x, gradient in zip((q, k, v), gradients, strict=True))


def _spoil_as_cudnn_does(dq, dk, dv, lse, only_causal):
    version, queries, keys = torch.backends.cudnn.version(), dq.shape[2], dk.shape[2]
    overflows = (-lse).exp().isinf()  # the weight of a key of zeros
    if version <= 91500 and (queries % 128 or keys % 128):
        dq.fill_(torch.nan)  # for what it reads out of bounds
    if version < 92600 and torch.cuda.get_device_capability() == (9, 0) and keys % 128 == 64 and not only_causal:
        dq.masked_fill_(overflows, torch.nan)
    if queries == 1 and overflows.any():
        dk.fill_(torch.nan)
        dv.fill_(torch.nan)


def _cudnn_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, causal):
    """For each sequence that is not empty, its queries, its keys and who sees whom."""
    _check_inputs(q, k, v)
    assert bias is None and (cu_q is cu_k or not causal), "torch lets neither through"
    assert all(x.isfinite().all() for x in (q, k, v)), "a tile may load the rows past the last sequence"
    for rows, keys in _flash_sequences(q[: cu_q[-1]], k, cu_q, cu_k, max_q, max_k):
        assert rows.stop - rows.start != 1, "a single query can give NaN"
        if rows.stop > rows.start:
            yield rows, keys, _top_left(_one(q[rows]), _one(k[keys]), causal)


def _cudnn_varlen_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, with_lse, dropout=0.0, causal=False, *_, scale):
    out, lse = q.new_full((*q.shape[:2], v.shape[2]), torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for rows, keys, visible in _cudnn_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, causal):
        one_out, one_lse = _forward(*map(_one, (q[rows], k[keys], v[keys])), scale, 0.0, 0.0, visible=visible)
        out[rows], lse[:, rows] = one_out[0].transpose(0, 1), one_lse[0]
    seed = torch.empty((), dtype=torch.int64)
    return out, lse, cu_q, cu_k, max_q, max_k, seed, seed, None


def _cudnn_varlen_backward(dout, q, k, v, out, lse, seed, offset, bias, *rest, scale):
    *lengths, _dropout, causal = rest
    _check_inputs(dout, out)
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and len(dout) == len(out) == len(q)
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, keys, visible in _cudnn_sequences(q, k, v, bias, *lengths, causal):
        tensors = map(_one, (dout[rows], q[rows], k[keys], v[keys], out[rows]))
        gradients = _backward(*tensors, lse[None, :, rows], scale, visible=visible)
        dq[rows], dk[keys], dv[keys] = (x[0].transpose(0, 1) for x in gradients)
    return dq, dk, dv


def _check_efficient(q, k, v, bias):
    _check_inputs(q, k, v, dtypes=(torch.float32, torch.float16, torch.bfloat16))
    _check_bias(bias, q, k)
    assert q.shape[1] == k.shape[1], "no GQA"
    strided = (q, k, v) if bias is None else (q, k, v, bias)
    assert all(x.shape[2] * x.stride(2) <= LARGEST_OFFSET for x in strided), "an offset overflows"
    assert bias is None or bias.shape[:3] == q.shape[:3], "the bias must be expanded"


def _efficient_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
    _check_efficient(q, k, v, bias)
    out, lse = _forward(q, k, v, scale, 0.0, 0.0, bias=bias, visible=_top_left(q, k, causal))
    seed = torch.empty((), dtype=torch.int64)
    return out, torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf), seed, seed


def _efficient_backward(dout, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale):
    _check_efficient(q, k, v, bias)
    assert lse.shape[2] % 32 == 0 and lse.is_contiguous(), "lse must be padded"
    assert out.stride(2) == out.shape[1] * out.shape[3], "out's token stride is taken to be dense"
    return *_backward(
        dout, q, k, v, out, lse[..., : q.shape[2]], scale, bias=bias, visible=_top_left(q, k, causal)
    ), None


def _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type, window):
    """For each sequence, its queries, its keys and who sees whom."""
    _check_efficient(*(x.transpose(1, 2) for x in (q, k, v)), None)
    assert not torch.version.hip, "ROCm has other kernels"
    assert bias is None and len(q) == 1, "a variable-length call takes no bias, and a batch of 1"
    assert 0 < max_q <= q.shape[1] and 0 < max_k <= k.shape[1] and (mask_type or not window)
    for rows, keys in _flash_sequences(q[0], k[0], cu_q, cu_k, max_q, max_k):
        queries, visible = rows.stop - rows.start, None
        if mask_type:
            corner = {1: 0, 2: keys.stop - keys.start - queries}[mask_type]
            visible = torch.ones(queries, keys.stop - keys.start, dtype=torch.bool).tril(corner)
            assert not window or visible.shape[0] == visible.shape[1], "backward can give NaN"
            visible = visible.triu(corner - window + 1) if window else visible
        yield rows, keys, visible


def _efficient_varlen_forward(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, with_lse=False, *, scale, window_size=None
):
    out = q.new_full((*q.shape[:3], v.shape[3]), torch.nan)
    lse = torch.full((len(cu_q) - 1, q.shape[2], -(-max_q // 32) * 32 * with_lse), torch.nan)
    sequences = _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type, window_size)
    for index, (rows, keys, visible) in enumerate(sequences):
        one_out, one_lse = _forward(*map(_one, (q[0, rows], k[0, keys], v[0, keys])), scale, 0.0, 0.0, visible=visible)
        out[0, rows], lse[index, :, : one_lse.shape[2]] = one_out[0].transpose(0, 1), one_lse[0]
    seed = torch.empty((), dtype=torch.int64)
    return out, lse, seed, seed, max_q, max_k


def _efficient_varlen_backward(dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, *rest, scale, window_size=None):
    _dropout, _seed, _offset, mask_type, _bias_gradient = rest
    assert lse.shape == (len(cu_q) - 1, q.shape[2], -(-max_q // 32) * 32) and lse.is_contiguous()
    assert out.stride(1) == out.shape[2] * out.shape[3], "out's token stride is taken to be dense"
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    sequences = _efficient_sequences(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type, window_size)
    for index, (rows, keys, visible) in enumerate(sequences):
        tensors = map(_one, (dout[0, rows], q[0, rows], k[0, keys], v[0, keys], out[0, rows]))
        own_lse, past_the_end = lse[None, index].tensor_split([rows.stop - rows.start], dim=2)
        assert past_the_end.isposinf().all(), "it reads lse in whole tiles"
        gradients = _backward(*tensors, own_lse, scale, visible=visible)
        dq[0, rows], dk[0, keys], dv[0, keys] = (x[0].transpose(0, 1) for x in gradients)
    return dq, dk, dv, None


def _flash_sequences(q, k, cu_q, cu_k, max_q, max_k):
    """For each sequence, how to index its queries and its keys."""
    if cu_q is None:
        assert q.ndim == 4
        return [(row, row) for row in range(len(q))]
    assert q.ndim == 3 and cu_q.dtype == cu_k.dtype == torch.int32 and cu_q[-1] == len(q) and cu_k[-1] <= len(k)
    assert cu_q.is_contiguous() and cu_k.is_contiguous() and cu_q[0] == cu_k[0] == 0
    assert len(cu_q) == len(cu_k) <= 65536, "the sequences are a dim of the grid"
    assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k, "the grid would miss the last rows"
    return [(slice(*cu_q[i : i + 2].tolist()), slice(*cu_k[i : i + 2].tolist())) for i in range(len(cu_q) - 1)]


def _bottom_right(queries, keys, longest, causal, left, right):
    """flash-attn 2 drops a side that is as long as the longest keys, and puts their length for one that is missing."""
    left, right = (-1 if side is None or side >= longest else side for side in (left, 0 if causal else right))
    if left < 0 and right < 0:
        return None
    left, right = (longest if side < 0 else side for side in (left, right))
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + right).triu(keys - queries - left)


def _one(x):
    return x.transpose(0, 1)[None]


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, scale, softcap, *shape):
    _check_inputs(q, k, v)
    assert q.shape[-1] == v.shape[-1] <= 256 or (q.shape[-1], v.shape[-1]) == (192, 128)
    assert max_q != 1 or q.shape[-2] == k.shape[-2], "it would swap the heads with the queries, and lse with them"
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)
    for rows, keys in _flash_sequences(q, k, cu_q, cu_k, max_q, max_k):
        masks = {"visible": _bottom_right(len(q[rows]), len(k[keys]), max_k or k.shape[1], *shape), "softcap": softcap}
        one_out, one_lse = _forward(_one(q[rows]), _one(k[keys]), _one(v[keys]), scale, 0.0, torch.inf, **masks)
        out[rows], lse[rows] = one_out[0].transpose(0, 1), one_lse[0].mT
    return out, lse.mT.contiguous()


def _flash_backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, scale, softcap, *shape):
    _check_inputs(dout, q, k, v, out)
    assert lse.is_contiguous() and lse.mT.shape == q.shape[:-1], "lse's strides are not read"
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))  # rows in no sequence are never written
    for rows, keys in _flash_sequences(q, k, cu_q, cu_k, max_q, max_k):
        masks = {"visible": _bottom_right(len(q[rows]), len(k[keys]), max_k or k.shape[1], *shape), "softcap": softcap}
        tensors = map(_one, (dout[rows], q[rows], k[keys], v[keys], out[rows], lse.mT[rows]))
        dq[rows], dk[keys], dv[keys] = (x[0].transpose(0, 1) for x in _backward(*tensors, scale, **masks))
    return dq, dk, dv


def _torch_flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
    assert q.shape[-1] == v.shape[-1], "flash-attn 2 has one head size"
    sides = window.get("window_size_left"), window.get("window_size_right")
    sides = (None, None) if torch.version.hip else sides
    out, lse = _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, scale, None, causal, *sides)
    if torch.version.hip and cu_q is not None:  # (batch, heads, longest)
        lse = torch.nn.utils.rnn.pad_sequence(lse.mT.split(cu_q.diff().tolist()), batch_first=True).mT.contiguous()
    return out, lse, None, None, None


def _torch_flash_backward(*args, scale, **window):
    *tensors, _dropout, causal, _seed, _offset = args
    return _flash_backward(
        *tensors, scale, None, causal, window.get("window_size_left"), window.get("window_size_right")
    )


def _overflows_in_a_tile(q, k, scale):
    """Whether a weight is infinite in the last tile of keys, which comes first. (batch, queries, heads, 1).

    The packages fuse score * scale - rounded(max * scale), so the largest weight is 2 to the power of that rounding.
    """
    last_tile = k[:, -64:].float().repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    row_max = torch.einsum("bqhd,bkhd->bqhk", q.float(), last_tile).amax(dim=3, keepdim=True)
    scale_log2 = torch.tensor(scale / math.log(2))
    return (row_max.double() * scale_log2.double() - row_max * scale_log2).exp2().to(q.dtype).isinf()


def _dequantized(x, descale, key):
    assert descale.dtype == torch.float32 and descale.shape == (key.shape[0], key.shape[2]), "one for each K/V head"
    return (x.float() * descale.repeat_interleave(x.shape[2] // key.shape[2], 1)[:, None, :, None]).bfloat16()


def _package_function(module, name):
    def function(q, k, v, softmax_scale, softcap, **given):
        sides = given.get("window_size") or (given["window_size_left"], given["window_size_right"])
        assert name.endswith("wd") == (None in sides) or min(sides) >= 0, "flash-attn 4 alone says None for no window"
        assert q.shape[-1] == v.shape[-1] or module != "flash_attn.flash_attn_interface", "it has one head size"
        causal = given.get("causal", given.get("is_causal"))
        lengths = map(given.get, ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
        rest = (*lengths, softmax_scale, softcap, causal, *sides)
        if q.dtype == torch.float8_e4m3fn:
            assert module == "flash_attn_interface" and q.shape[-1] % 16 == 0 and q.shape[-1] == v.shape[-1]
            q, k, v = (_dequantized(x, given[f"{n}_descale"], k) for n, x in zip("qkv", (q, k, v), strict=True))
        if "dout" not in given:
            out, lse = _flash_forward(q, k, v, *rest)
            if q.ndim == 4 and not softcap:
                out.masked_fill_(_overflows_in_a_tile(q, k, softmax_scale), torch.nan)
            return out, None if name == "_flash_attn_fwd" and not given.get("return_lse") else lse, None, None
        if module == "flash_attn_interface" and given.get("deterministic"):
            assert q.shape[-1] <= 192, "no deterministic backward for such heads"
        gradients = _flash_backward(
            given["dout"], q, k, v, given["out"], given.get("softmax_lse", given.get("lse")), *rest
        )
        if name == "_flash_attn_bwd":
            return gradients
        for key, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
            given[key].copy_(gradient)
        return torch.empty(0)

    return function


def _with_signature(function, text):
    required, _, optional = (names.split() for names in text.partition("|"))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [*(inspect.Parameter(n, kind) for n in required), *(inspect.Parameter(n, kind, default=None) for n in optional)]
    )

    def call(*args, **kwargs):
        return function(**signature.bind(*args, **kwargs).arguments)

    call.__signature__ = signature
    return call


_ATEN = {
    "cudnn": {
        "_scaled_dot_product_cudnn_attention": _cudnn_forward,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
        "_cudnn_attention_forward": _cudnn_varlen_forward,
        "_cudnn_attention_backward": _cudnn_varlen_backward,
    },
    "efficient": {
        "_scaled_dot_product_efficient_attention": _efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_efficient_attention_forward": _efficient_varlen_forward,
        "_efficient_attention_backward": _efficient_varlen_backward,
    },
    "torch flash": {
        "_flash_attention_forward": _torch_flash_forward,
        "_flash_attention_backward": _torch_flash_backward,
    },
}
