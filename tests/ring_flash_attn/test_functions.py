"""Each function, on shards that are cut as ring-flash-attn's users cut them, against unsharded attention."""

import inspect
import pickle
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from cp_kernels import ring_flash_attn as ring
from cp_kernels.diagnostics.reference import reference_results
from tests.marks import extended
from tests.ranks import run_ranks

OPTIONS = "dropout_p softmax_scale causal window_size alibi_slopes deterministic return_attn_probs group"
LLAMA3 = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k heads_k_stride local_k_slice"


def in_order(tokens, rank, world):
    return tokens.chunk(world)[rank]


def zigzag(tokens, rank, world):
    return torch.cat([tokens.chunk(2 * world)[index] for index in (rank, -1 - rank)])


# How a document is cut, and the arguments between the tensors and the options.
FAMILIES = {
    "ring_flash_attn": (in_order, ""),
    "zigzag_ring_flash_attn": (zigzag, ""),
    "stripe_flash_attn": (lambda tokens, rank, world: tokens[rank::world], ""),
    "ring_flash_attn_varlen": (in_order, "cu_seqlens max_seqlen"),
    "zigzag_ring_flash_attn_varlen": (zigzag, "cu_seqlens max_seqlen"),
    "llama3_flash_attn_varlen": (in_order, LLAMA3),
}
FORMS = {"": "q k v", "_kvpacked": "q kv", "_qkvpacked": "qkv"}


def test_the_signatures():
    for family, (_, lengths) in FAMILIES.items():
        for form, tensors in FORMS.items():
            function = getattr(ring, name := f"{family}{form}_func")
            parameters = inspect.signature(function).parameters
            assert list(parameters) == f"{tensors} {lengths} {OPTIONS}".split() and name in ring.__all__
            defaults = [parameters[option].default for option in OPTIONS.split()]
            assert defaults == [0.0, None, False, (-1, -1), None, False, False, None]
            assert pickle.loads(pickle.dumps(function)) is function


def test_preparing_a_ranks_documents():
    def prepare(causal, rank):
        boundaries = torch.tensor([0, 7, 14, 16], dtype=torch.int32)
        queries, keys, *others = ring.llama3_flash_attn_prepare_cu_seqlens(boundaries, causal, rank, 4)
        assert queries.dtype == keys.dtype == torch.int32
        return queries.tolist(), keys.tolist(), *others

    assert prepare(True, 0) == ([0, 4], [0, 4], 4, 4, slice(0, 4))
    assert prepare(True, 1) == ([0, 3, 4], [0, 7, 8], 3, 7, slice(0, 8))
    assert prepare(False, 1) == ([0, 3, 4], [0, 7, 14], 3, 7, slice(0, 14))
    assert prepare(True, 3) == ([0, 2, 4], [0, 7, 9], 2, 7, slice(7, 16))
    with pytest.raises(ValueError, match="a multiple of the number of ranks"):
        ring.llama3_flash_attn_prepare_cu_seqlens(torch.tensor([0, 7]), True, 0, 2)


def _check(family, form, group, causal=True, window=(-1, -1), dropout=0.0, wrap=lambda function: function):
    (cut, lengths), rank, world = FAMILIES[family], dist.get_rank(group), dist.get_world_size(group)
    unit, is_llama3 = 2 * world, lengths == LLAMA3
    ends = [0, 3, 3, 4 * unit - 1, 6 * unit] if is_llama3 else [0, unit, unit, 4 * unit, 6 * unit]
    pieces = pairwise(ends if lengths and not is_llama3 else ends[::4])
    own = torch.cat([cut(torch.arange(*piece), rank, world) for piece in pieces if piece[0] < piece[1]])
    torch.manual_seed(0)
    kv_heads = 4 if form == "_qkvpacked" else 2
    whole = [torch.randn(1 if lengths else 2, ends[-1], heads, 8) for heads in (4, kv_heads, kv_heads, 4)]
    *leaves, dout = (x[0, own] if lengths else x[:, own] for x in whole)
    q, k, v = (x.requires_grad_() for x in leaves)

    tensors = [q, k, v] if not form else [q, torch.stack([k, v], -3)] if kv_heads == 2 else [torch.stack(leaves, -3)]
    boundaries = torch.tensor(ends, dtype=torch.int32)
    described = (boundaries // world, 6) if lengths else ()
    if is_llama3:
        *described, keys = ring.llama3_flash_attn_prepare_cu_seqlens(boundaries, causal, rank, world)
        described += 1, keys
    function = wrap(getattr(ring, f"{family}{form}_func"))
    torch.manual_seed(1)
    out, lse, nothing = function(*tensors, *described, dropout, 0.4, causal, window, None, True, True, group)
    out.backward(dout)

    torch.manual_seed(1)
    options = {"dropout": dropout, "dropout_seed": int(torch.randint(2**63 - 1, ())), "scale": 0.4, "causal": causal}
    options |= {"window": [None if side < 0 else side for side in window], "cu_seqlens": ends if lengths else None}
    right = reference_results(*whole, torch.float64, **options)
    for name, x in {"out": out, "lse": lse.mT, "dq": q.grad, "dk": k.grad, "dv": v.grad}.items():
        expected = right[name][0, own] if lengths else right[name][:, own]
        torch.testing.assert_close(x, expected.float(), msg=lambda text, name=name: f"{family} {name}: {text}")
    assert nothing is None and lse.is_contiguous()
    if not dropout:
        torch.testing.assert_close(function(*tensors, *described, 0.0, 0.4, causal, window, group=group), out)


def _check_families(size):
    group = dist.new_subgroups(size)[0] if size < dist.get_world_size() else None
    for family in FAMILIES:
        _check(family, "", group)
        _check(family, "_kvpacked", group, causal=False, window=(3, 2))
        _check(family, "_qkvpacked", group, window=(5, -1), dropout=0.3)


@pytest.mark.parametrize(
    ("world", "size"), [(2, 2), *extended((4, 2), (1, 1)), pytest.param(3, 3, marks=pytest.mark.slow)]
)
def test_they_are_exact(world, size):
    run_ranks(world, _check_families, size)


def _compiled():
    for family in FAMILIES:
        fullgraph = family in ("ring_flash_attn", "zigzag_ring_flash_attn")
        torch.compiler.reset()
        _check(family, "", None, wrap=lambda f, whole=fullgraph: torch.compile(f, backend="aot_eager", fullgraph=whole))


@pytest.mark.slow
def test_they_compile():
    run_ranks(2, _compiled)


def _refusals():
    rank, x, flat = dist.get_rank(), torch.randn(1, 4, 2, 8), torch.randn(4, 2, 8)

    def llama3(boundaries, causal):
        *lengths, keys = ring.llama3_flash_attn_prepare_cu_seqlens(torch.tensor(boundaries), True, rank, 2)
        return ring.llama3_flash_attn_varlen_func(flat, flat, flat, *lengths, 1, keys, causal=causal)

    for call, message in (
        (lambda: ring.ring_flash_attn_func(x, x, x, alibi_slopes=torch.ones(2) if rank else None), "alibi_slopes"),
        (lambda: ring.ring_flash_attn_func(x, x[:, :2], x[:, :2], causal=True), "as many keys as queries"),
        (lambda: ring.ring_flash_attn_func(*[x[:, rank:]] * 3), "disagree on sharding"),
        (lambda: ring.zigzag_ring_flash_attn_func(*[x[:, :3]] * 3), "a multiple of 4"),
        (lambda: ring.ring_flash_attn_qkvpacked_func(x), r"must end with \(tokens, 3, heads"),
        (lambda: ring.ring_flash_attn_varlen_func(x, x, x, torch.tensor([0, 4]), 4), r"must be \(tokens, heads"),
        (lambda: ring.ring_flash_attn_varlen_func(flat, flat, flat, torch.tensor([0, 8]), 8), "Divide the whole"),
        (lambda: llama3([0, 8], causal=False), "do not fit together"),
        (lambda: llama3([0, 2 + rank, 8], causal=True), "do not fit together"),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=message):
            call()

    boundaries = torch.tensor([0, 2, 4])
    before = ring.ring_flash_attn_varlen_func(flat, flat, flat, boundaries, 2)
    boundaries[1] = 1
    after = ring.ring_flash_attn_varlen_func(flat, flat, flat, boundaries, 3)
    assert not torch.equal(before, after)
    assert torch.equal(after, ring.ring_flash_attn_varlen_func(flat, flat, flat, boundaries.clone(), 3))


def test_what_cannot_be_honoured_is_refused_on_every_rank():
    run_ranks(2, _refusals)
