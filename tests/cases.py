"""One call of `attention`, described as data, and its comparison with the unsharded fp64 result."""

from dataclasses import dataclass, replace

import torch

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.diagnostics.reference import error_ratios
from cp_kernels.plan.runs import coalesce, consecutive, shares
from cp_kernels.runtime.adjoints import sum_ranks
from tests import masks


@dataclass(frozen=True)
class Case:
    length: int = 22
    kv_length: int | None = None
    batch: int = 2
    heads: int = 4
    kv_heads: int | None = None
    head_dim: int = 16
    value_dim: int | None = None
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"  # or balanced, cat, shuffled, asked, zigzag, stripe, permuted
    strides: str = "dense"  # or heads_first, fused, every_other, unaligned, broadcast
    causal: bool = False
    window: tuple | None = None
    cu_seqlens: tuple | None = None
    mask: tuple | None = None  # as `tests.masks` describes one
    key_mask: str | None = None  # bool, left_padding, right_padding, per_head, additive, additive_per_head, lowest
    bias: tuple | None = None  # whether it has (the batch, the heads)
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    dropout: float = 0.0
    return_lse: bool = True
    training: bool = True  # on a CPU, only inference merges blocks of 16 bits
    block: str | None = None
    ops: str | None = None
    schedule: str | None = None
    device: str = "cpu"
    seed: int = 0

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def keys(self):
        return self.length if self.kv_length is None else self.kv_length


def whole_inputs(case):
    """(q, k, v, dout) and the options of the reference. Every rank draws the same ones."""
    generator = torch.Generator().manual_seed(case.seed)
    kv_heads, value_dim = case.kv_heads or case.heads, case.value_dim or case.head_dim

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(case.device, case.dtype)

    tensors = [
        draw(case.batch, case.length, case.heads, case.head_dim),
        draw(case.batch, case.keys, kv_heads, case.head_dim),
        draw(case.batch, case.keys, kv_heads, value_dim),
        draw(case.batch, case.length, case.heads, value_dim),
    ]
    if case.strides == "broadcast":  # as `out.sum()` gives dout, and as K/V shared by a batch are
        tensors[1:] = [x[:1].expand_as(x) for x in tensors[1:3]] + [draw().expand_as(tensors[3])]
    options = {name: getattr(case, name) for name in ("causal", "window", "cu_seqlens", "scale", "softcap")}
    if case.mask:
        options["visible"] = masks.matrix(case.mask, case.length, case.keys)
    if case.dropout:
        options |= {"dropout": case.dropout, "dropout_seed": case.seed * 0x1234567890ABCDEF % 2**64}
    if case.key_mask:
        options["key_mask"] = _key_mask(case, draw)
    if case.bias:
        bias = draw(case.batch if case.bias[0] else 1, case.heads if case.bias[1] else 1, case.length, case.keys)
        options["bias"] = bias.masked_fill(bias < -0.7, -torch.inf)
    if case.sinks:
        options["sinks"] = draw(case.heads)
    return tensors, options


def _key_mask(case, draw):
    noise = draw(case.batch, case.heads, case.keys) if "per_head" in case.key_mask else draw(case.batch, case.keys)
    if "padding" in case.key_mask:  # the last row of the batch is all padding
        valid = torch.linspace(0.7 * case.keys, 0, case.batch, device=case.device)
        mask = torch.arange(case.keys, device=case.device) < valid[:, None]
        return mask.flip(1) if case.key_mask == "left_padding" else mask
    if "additive" in case.key_mask:
        return noise.masked_fill(noise < -0.5, -torch.inf)
    if case.key_mask == "lowest":
        return torch.zeros_like(noise, dtype=torch.float32).masked_fill(noise < 0.5, torch.finfo(torch.float32).min)
    return noise > -0.3


def make_sharding(case, length, mesh):
    if case.layout == "balanced":
        mask = masks.build(case.mask) if case.mask and case.length == case.keys else None
        return Sharding.balanced(length, mesh, window=case.window, cu_seqlens=case.cu_seqlens, mask=mask)
    if case.layout == "cat":
        return Sharding.cat(Sharding.contiguous(length // 3, mesh), Sharding.contiguous(length - length // 3, mesh))
    contiguous = Sharding.contiguous(length, mesh)
    generator, world = torch.Generator().manual_seed(case.seed), contiguous.grid.world
    if case.layout == "zigzag":  # two documents, and what is left over
        short, rest = length // (6 * world) * 2 * world, length % (2 * world)
        documents = Sharding.zigzag(length - rest, mesh, cu_seqlens=(0, short, length - rest))
        return Sharding.cat(documents, Sharding.contiguous(rest, mesh))
    if case.layout == "stripe":
        return Sharding.from_positions([range(rank, length, world) for rank in range(world)], mesh)
    if case.layout == "permuted":
        return Sharding.from_positions(torch.randperm(length, generator=generator).tensor_split(world), mesh)
    if case.layout != "shuffled":
        return contiguous
    # Short runs assigned at random, in no order, with no regard for equal sizes.
    runs = consecutive(shares(length, 3 * world))
    order, owners = (
        torch.randperm(len(runs), generator=generator),
        torch.randint(world, (len(runs),), generator=generator),
    )
    return Sharding._from_layout(tuple(coalesce(runs[i] for i in order if owners[i] == r) for r in range(world)), mesh)


def restride(x, strides):
    """The same values, in other strides, with NaN in the gaps."""
    batch, tokens, heads, dim = x.shape
    if strides == "heads_first":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if strides == "fused":
        return x.new_full((batch, tokens, 3, heads, dim), torch.nan)[:, :, 1].copy_(x)
    if strides == "every_other":
        return x.new_full((batch, tokens, heads, 2 * dim), torch.nan)[..., ::2].copy_(x)
    if strides == "unaligned":
        return x.new_full((batch, tokens, heads, dim + 1), torch.nan)[..., 1:].copy_(x)
    if strides == "broadcast":
        for axis in range(4):
            if x.shape[axis] and torch.equal(x, x.narrow(axis, 0, 1).expand_as(x)):
                x = x.narrow(axis, 0, 1).expand_as(x)
    return x


def run_case(case, mesh=None, attention=cp_kernels.attention):
    """out, lse and the gradients, gathered."""
    (query, key, value, dout), options = whole_inputs(case)
    sharding, kv_sharding = make_sharding(case, case.length, mesh), make_sharding(case, case.keys, mesh)
    local = [sharding.split(query), kv_sharding.split(key), kv_sharding.split(value), sharding.split(dout)]
    *leaves, local_dout = (restride(x, case.strides).detach() for x in local)
    if options.pop("visible", None) is not None:
        options["mask"] = masks.build(case.mask)
    if case.key_mask:
        options["key_mask"] = kv_sharding.split(options["key_mask"], dim=-1)
    if case.bias:
        options["bias"] = sharding.split(options["bias"], dim=2)
    if case.sinks:
        leaves.append(options["sinks"])
    placement = {"mesh": mesh} if case.layout == "asked" else {"sharding": sharding, "kv_sharding": kv_sharding}
    inputs = [*leaves, local_dout, *(options[name] for name in ("key_mask", "bias") if name in options)]
    before = [x.clone() for x in inputs]

    for leaf in leaves:
        leaf.requires_grad_(case.training)
    options |= {name: getattr(case, name) for name in ("return_lse", "block", "ops", "schedule")}
    result = attention(*leaves[:3], **placement, **options)
    out, lse = result if case.return_lse else (result, None)
    gradients = torch.autograd.grad(out, leaves, local_dout) if case.training else ()

    assert out.is_contiguous() and out.dtype == case.dtype, case
    assert all(torch.equal(x, was) for x, was in zip(inputs, before, strict=True)), f"an input changed in {case}"
    results = {"out": sharding.gather(out.detach())}
    if case.training:
        results["dq"] = sharding.gather(gradients[0])
        results |= {"dk": kv_sharding.gather(gradients[1]), "dv": kv_sharding.gather(gradients[2])}
    if case.training and case.sinks:
        results["dsinks"] = sum_ranks(gradients[3], sharding.grid)
    if case.return_lse:
        assert lse.dtype == torch.float32 and not lse.requires_grad, case
        results["lse"] = sharding.gather(lse)
    return results


def check_case(case, mesh=None, attention=cp_kernels.attention):
    check_results(case, mesh, run_case(case, mesh, attention))


def check_results(case, mesh, results):
    tensors, options = whole_inputs(case)
    ratios = error_ratios(results, *tensors, **options)
    assert all(ratio <= 1 for ratio in ratios.values()), f"errors over their limits: {ratios} in {case} on {mesh}"


EVERYTHING = Case(
    length=37, heads=6, kv_heads=2, value_dim=24, causal=True, window=(9, None), cu_seqlens=(0, 5, 16, 16, 37),
    key_mask="bool", bias=(True, True), scale=0.3, softcap=2.0, sinks=True, layout="balanced",
)  # fmt: skip

LENGTHS = [
    Case(length=10),
    Case(length=7, layout="asked"),
    Case(length=1),
    Case(length=2, layout="asked", causal=True),
    Case(length=8, batch=1, return_lse=False),
    Case(length=7, batch=3),
    Case(length=2, heads=4),  # as many tokens as a rank has heads hides a wrong transpose
    Case(length=13, kv_length=29),
    Case(length=29, kv_length=3, layout="asked", key_mask="bool"),
    Case(length=13, kv_length=29, causal=True),
    Case(length=29, kv_length=13, window=(2, 1)),
    Case(length=5, kv_length=0),
    Case(length=0, kv_length=5),
    Case(batch=0),
    Case(length=22, layout="cat"),
]
HEADS = [
    Case(heads=1),
    Case(heads=3, length=15),
    Case(heads=9, kv_heads=3, sinks=True, key_mask="per_head"),
    Case(heads=14, kv_heads=7, batch=1, bias=(False, True)),
    Case(heads=8, kv_heads=1, causal=True),
    Case(heads=8, kv_heads=2, value_dim=8),
    Case(head_dim=5, value_dim=7, heads=3),
]
STRIDES = [
    Case(strides=strides, causal=causal, layout="balanced")
    for strides in ("heads_first", "fused", "every_other", "unaligned", "broadcast")
    for causal in (False, True)
]
KEY_MASKS = [
    *(Case(key_mask=kind) for kind in ("bool", "right_padding", "per_head", "additive", "additive_per_head", "lowest")),
    *(
        Case(key_mask=kind, causal=True, layout="balanced")
        for kind in ("bool", "left_padding", "right_padding", "lowest")
    ),
    Case(key_mask="bool", batch=6, length=6),
    Case(key_mask="right_padding", length=12, layout="cat"),
    Case(key_mask="bool", window=(3, 2), heads=4, kv_heads=2),
]
POSITIONS = [
    *(Case(causal=True, layout=layout, length=31) for layout in ("contiguous", "balanced", "cat", "shuffled")),
    Case(causal=True, window=(3, None), length=16),
    Case(window=(4, 7), layout="shuffled", length=41),
    Case(window=(None, 2), layout="cat"),
    Case(window=(5, None), layout="balanced"),
    Case(window=(0, 0)),
    Case(cu_seqlens=(0, 5, 16), length=16),
    Case(cu_seqlens=(0, 5, 16), length=16, causal=True, layout="balanced"),
    Case(cu_seqlens=(0, 1, 2, 30, 31, 47), length=47, causal=True, window=(6, 0), layout="shuffled"),
]
PREFIX = ("|", masks.CAUSAL, ("rectangles", ((0, 11, 0, 11),)))
IMAGES = ("|", ("window", 6, 0), ("rectangles", ((3, 12, 3, 12), (20, 31, 20, 31), (0, 37, 0, 2))))
MASKS = [
    Case(length=37, mask=PREFIX, layout="balanced"),
    Case(length=37, mask=IMAGES, layout="zigzag", key_mask="bool"),
    Case(length=37, mask=("&", IMAGES, ("documents", (0, 15, 37))), layout="stripe"),
    Case(length=37, kv_length=29, mask=masks.random_blocks(37, 29, (8, 6)), layout="permuted", causal=True),
    Case(length=37, mask=("rectangles", ())),
    Case(length=300, batch=1, heads=2, mask=masks.random_squares(300, 9, 300), causal=True, key_mask="left_padding"),
    EVERYTHING.but(mask=("|", masks.random_squares(37, 2, 300), ("window", 1, 0)), window=None, cu_seqlens=None),
    EVERYTHING.but(mask=IMAGES, causal=False, softcap=None, layout="permuted"),
    EVERYTHING.but(mask=masks.random_blocks(37, 37, (5, 5), 0.7), dtype=torch.bfloat16),
]
DROPOUT = [
    Case(dropout=0.3, heads=9, kv_heads=3, seed=1),
    Case(dropout=0.5, causal=True, layout="stripe", schedule="staged", seed=2),
    Case(dropout=0.5, window=(0, 0), layout="asked", seed=3),
    Case(dropout=1.0),
    EVERYTHING.but(dropout=0.1, mask=PREFIX, causal=False, layout="permuted", dtype=torch.float16, seed=4),
]
SCORES = [
    *(Case(bias=shape, layout="shuffled") for shape in ((False, False), (True, False), (False, True), (True, True))),
    Case(bias=(True, True), causal=True, key_mask="additive", kv_length=9),
    Case(softcap=1.5, scale=0.7, causal=True),
    Case(sinks=True, key_mask="right_padding", return_lse=False),
    Case(sinks=True, kv_length=3, window=(1, 0)),
    EVERYTHING,
    EVERYTHING.but(softcap=None, layout="shuffled"),
]
DTYPES = [
    case.but(dtype=dtype)
    for dtype in (torch.float16, torch.bfloat16)
    for case in (Case(length=67), Case(causal=True, layout="balanced", length=67, kv_heads=1), EVERYTHING)
]
INFERENCE = [case.but(training=False) for case in DTYPES]
# With so few keys, v . dout and out . dout nearly cancel in backward.
FEW_KEYS = [
    Case(length=1, kv_length=9, batch=3, head_dim=8, value_dim=16, layout="cat", strides="broadcast", causal=True,
         bias=(False, False), scale=0.5, seed=60),
    Case(length=14, kv_length=1, batch=3, heads=3, kv_heads=1, head_dim=40, layout="asked", strides="fused",
         bias=(True, True), seed=3),
    Case(length=70, batch=3, heads=6, kv_heads=2, head_dim=40, window=(0, 0), scale=0.5),
    Case(length=3, heads=3, head_dim=1, dtype=torch.bfloat16, layout="shuffled", causal=True, cu_seqlens=(0, 3),
         seed=1),
    Case(length=56, kv_length=1, batch=3, heads=1, dtype=torch.float16, layout="cat", strides="every_other", scale=0.5,
         softcap=1.0, sinks=True, seed=27),
    Case(length=44, kv_length=1, batch=3, heads=1, head_dim=8, dtype=torch.float16, layout="balanced",
         strides="unaligned", window=(9, None), scale=0.05, sinks=True, seed=2772),
]  # fmt: skip
ALL = [*LENGTHS, *HEADS, *STRIDES, *KEY_MASKS, *POSITIONS, *MASKS, *SCORES, *DTYPES]
