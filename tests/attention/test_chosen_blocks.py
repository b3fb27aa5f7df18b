"""Blocks that are chosen for each head, and FlexAttention's BlockMask, against the dense mask of the same pairs."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

import cp_kernels
from cp_kernels import Mask, Sharding
from cp_kernels.api import block_mask
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.diagnostics.reference import error_ratios
from cp_kernels.peers.checksums import Pending
from cp_kernels.runtime import plans
from tests import cases
from tests.cases import Case
from tests.choices import IN_GROUPS
from tests.marks import extended, slow
from tests.nccl_rules import Batch
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording


def by_head(case, size=(8, 6), shared=(False, False), density=0.5):
    """A `Mask.blocks` of the case, and its pairs."""
    dims = [1 if same else count for same, count in zip(shared, (case.batch, case.heads), strict=True)]
    blocks = (-(-length // side) for length, side in zip((case.length, case.keys), size, strict=True))
    matrix = torch.rand(*dims, *blocks, generator=torch.Generator().manual_seed(case.seed)) < density
    pairs = matrix.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)[..., : case.length, : case.keys]
    return Mask.blocks(matrix.to(case.device), size), pairs


def flex(case, size=8, shared=(False, False)):
    """A BlockMask with empty, full and partial blocks and a row that sees nothing, and its pairs."""
    reach = torch.arange(case.heads, device=case.device) * 7 + 9

    def mask_mod(b, h, q, k):
        b, h = (0 if same else index for same, index in zip(shared, (b, h), strict=True))
        return ((k <= q) & (q - k < reach[h]) | (k < 3 + 5 * b)) & (q != 11)

    sizes = case.batch, case.heads, case.length, case.keys
    dims = (None if same else count for same, count in zip(shared, sizes, strict=False))
    return create_block_mask(mask_mod, *dims, *sizes[2:], case.device, size), create_mask(mask_mod, *sizes, case.device)


def check(case, mask, pairs, mesh=None, attention=cp_kernels.attention):
    results = cases.run_case(case, mesh, partial(attention, mask=mask))
    tensors, options = cases.whole_inputs(case)
    ratios = error_ratios(results, *tensors, visible=pairs, **options)
    assert all(ratio <= 1 for ratio in ratios.values()), f"{ratios} in {case} on {mesh}"


BASE = Case(length=37, heads=4, kv_heads=2)
CALLS = [
    (BASE, by_head),
    (BASE.but(layout="zigzag"), flex),
    (BASE.but(kv_length=29, layout="permuted", dtype=torch.bfloat16), partial(by_head, shared=(True, False))),
    (BASE.but(layout="cat", key_mask="per_head", causal=True), partial(flex, shared=(False, True))),
    (BASE.but(layout="asked", dropout=0.3, seed=1), partial(flex, size=(5, 40))),
    (cases.EVERYTHING.but(layout="shuffled"), partial(flex, shared=(True, True))),
    (BASE.but(heads=9, kv_heads=3, layout="stripe"), partial(by_head, size=(16, 16))),
    (BASE.but(length=2), by_head),
    (BASE, partial(by_head, density=0)),
]
SMALL = Case(length=41, batch=1, heads=2, kv_heads=1, block="triton")


def _check_meshes(meshes, calls):
    for ring, ulysses in meshes:
        mesh = make_mesh(ring, ulysses)
        for case, make in calls:
            check(case, *make(case), mesh)
        with IN_GROUPS.forced():
            case, make = calls[0]
            check(case.but(kv_heads=case.heads), *make(case), mesh)


def test_one_device():
    for case, make in CALLS:
        check(case, *make(case))


def test_a_ring_and_ulysses():
    run_ranks(2, _check_meshes, [(2, 1), (1, 2)], CALLS[:5])


@pytest.mark.slow
def test_both_at_once_and_a_staged_ring():
    run_ranks(4, _check_meshes, [(2, 2), (4, 1)], [(case.but(schedule="staged"), make) for case, make in CALLS])


@pytest.mark.parametrize(
    ("case", "make"),
    [
        (SMALL, partial(flex, size=(16, 40))),
        *extended(
            (SMALL.but(batch=2, layout="cat", dtype=torch.float16), partial(by_head, size=(24, 10))),
            (SMALL.but(length=150, heads=1, window=(70, 9)), partial(by_head, size=(80, 64), density=0.7)),
            (
                cases.EVERYTHING.but(heads=2, kv_heads=1, batch=1, dropout=0.2, block="triton"),
                partial(flex, size=16),
            ),
        ),
    ],
)
def test_triton(case, make):
    check(case, *make(case))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts in the interpreter")
@pytest.mark.parametrize("size", [64, *slow(128)])
def test_triton_multiplies_only_the_chosen_blocks(size):
    length, dim, flop, dot = 8 * size, 16, [], InterpreterBuilder.create_dot
    matrix = torch.eye(8, dtype=torch.bool)[torch.rand(1, 2, 8).argsort()]  # an eighth, and another for each head
    x = torch.randn(1, length, 2, dim, requires_grad=True)

    def counted(builder, a, b, *rest):
        flop.append(2 * a.data.size * b.data.shape[1])
        return dot(builder, a, b, *rest)

    with mock.patch.object(InterpreterBuilder, "create_dot", counted):
        cp_kernels.attention(x, x, x, mask=Mask.blocks(matrix, size), block="triton").sum().backward()
    products = 2 + 3 + 4  # of the forward, dQ, and dK with dV
    assert sum(flop) == products * 2 * length**2 * dim * 2 // 8


def _triton_on_a_ring():
    case = SMALL.but(layout="zigzag")
    check(case, *flex(case, 16), make_mesh(2, 1))


@pytest.mark.extended
def test_triton_on_a_ring():
    run_ranks(2, _triton_on_a_ring)


def test_a_block_mask_is_read_as_flex_attention_reads_it():
    case = BASE.but(length=32)
    causal = torch.ones(32, 32, dtype=torch.bool).tril()
    indices = torch.tensor([[0, 3], [1, 0], [2, 0], [3, 1]], dtype=torch.int32)[None, None]
    counts = torch.tensor([[[1, 2, 0, 2]]], dtype=torch.int32)
    blocks = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 1]]).bool()
    listed = blocks.repeat_interleave(8, 0).repeat_interleave(8, 1)
    of_blocks = partial(BlockMask.from_kv_blocks, BLOCK_SIZE=8, seq_lengths=(32, 32), compute_q_blocks=False)

    check(case, of_blocks(counts, indices), listed)
    # Blocks that are not listed stay empty, and full ones do not ask the function.
    check(case, of_blocks(counts, indices, mask_mod=lambda b, h, q, k: k <= q), listed & causal)
    check(case, of_blocks(0 * counts, indices, counts, indices, mask_mod=lambda b, h, q, k: k < 0), listed)
    # The function gets each head, though all share the blocks.
    by_heads = torch.stack([causal.tril(-head) for head in range(4)])
    check(case, of_blocks(counts, indices, mask_mod=lambda b, h, q, k: k <= q - h), listed & by_heads)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_what_the_function_captured_is_seen(mode):
    x, lag = torch.randn(1, 8, 1, 8), 0
    with mode(), mock.patch.object(block_mask, "_read", wraps=block_mask._read) as read:
        first = torch.tensor(0)

        def mask_mod(b, h, q, k):
            return (k <= q - lag) & (k >= first + 0)

        mask = create_block_mask(mask_mod, None, None, 8, 8, "cpu")
        for lag, start in ((0, 0), (0, None), (2, None), (2, 3)):  # noqa: B007
            if start is not None:
                first.fill_(start)
            dense = cp_kernels.attention(x, x, x, bias=create_mask(mask_mod, 1, 1, 8, 8, "cpu"))
            torch.testing.assert_close(cp_kernels.attention(x, x, x, mask=mask), dense)
    assert read.call_count == (3 if mode is torch.no_grad else 4)


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


def test_only_partial_blocks_are_evaluated_and_empty_ones_cost_nothing():
    length, size = 1024, 32
    mask = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 96), None, None, length, length, "cpu", size)
    partial_blocks, full_blocks = mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()
    with _Largest() as largest:
        blocks = block_mask.read_blocks(mask, 2, 4, on_host=True)
    assert largest.elements == partial_blocks * size**2 < length**2 / 16
    assert blocks.states.shape[:2] == (1, 1) and len(blocks.patterns) == 4  # empty, full, and the two edges

    x, kernel = torch.randn(1, length, 1, 8), cpu_flash.KERNEL
    with mock.patch.object(kernel, "run_forward", wraps=kernel.run_forward) as run:
        cp_kernels.attention(x, x, x, mask=mask)
    assert sum(call.args[0].block.pairs for call in run.call_args_list) == (partial_blocks + full_blocks) * size**2


def _traffic_and_plans():
    ring, ulysses, x = make_mesh(2, 1), make_mesh(1, 2), torch.randn(1, 32, 2, 8)
    window = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 8), None, None, 64, 64, "cpu", 8)
    sent = []
    for mask in (None, None, window):
        with recording() as traffic:
            cp_kernels.attention(x, x, x, sharding=Sharding.contiguous(64, ring), mask=mask)
        sent.append(sum(size for batch in traffic if isinstance(batch, Batch) for _, size in batch.sends))
    assert sent[2] == (sent[1] // 4 if dist.get_rank() == 0 else 0) and sent[1]

    with mock.patch.object(plans, "RingPlan", wraps=plans.RingPlan) as plan:
        for seed in range(3):
            case = BASE.but(seed=seed)
            check(case, *by_head(case), ulysses)
    assert plan.call_count == 1

    causal = create_block_mask(lambda b, h, q, k: k <= q, None, None, 64, 64, "cpu", 8)
    assert torch.equal(*(Sharding.balanced(64, ring, mask=mask).positions() for mask in (causal, Mask.causal())))
    other = create_block_mask(lambda b, h, q, k: k <= q - dist.get_rank(), None, None, 64, 64, "cpu", 8)
    shard = create_block_mask(lambda b, h, q, k: k <= q, None, None, 32, 32, "cpu", 8)
    own = Mask.blocks(torch.eye(8, dtype=torch.bool).roll(dist.get_rank(), 0).expand(1, 2, 8, 8), 8)
    for mesh in (ring, ulysses):
        for mask, message in (
            (other, "disagree on mask"),
            (own, "disagree on the mask's blocks"),
            (shard, "for all ranks' tokens, not for a shard"),
        ):
            with pytest.raises(ValueError, match=message):
                cp_kernels.attention(x, x, x, sharding=Sharding.contiguous(64, mesh), mask=mask)

    sharding = Sharding.contiguous(64, ring)
    with mock.patch.object(Pending, "peek", return_value=None) if dist.get_rank() else nullcontext():  # a busy GPU
        for mask in (Mask.blocks(torch.ones(1, 2, 8, 8, dtype=torch.bool), 8), own):
            cp_kernels.attention(x, x, x, sharding=sharding, mask=mask)
    with pytest.raises(ValueError, match="disagree on the mask's blocks"):
        cp_kernels.attention(x, x, x, sharding=sharding)
    cp_kernels.attention(x, x, x, sharding=sharding)


def test_empty_blocks_are_not_sent_and_new_blocks_need_no_plan():
    run_ranks(2, _traffic_and_plans)


def test_chosen_blocks_are_values_that_combine():
    mask, pairs = by_head(BASE)
    causal = torch.ones(37, 37, dtype=torch.bool).tril()
    for both in (mask & Mask.causal(), Mask.causal() & mask):
        assert torch.equal(both.dense(37, 37), pairs & causal)
    check(BASE, both, pairs & causal)
    for twin in (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
        assert torch.equal(twin.dense(37, 37), pairs)
    assert mask != by_head(BASE.but(seed=1))[0]

    matrix = torch.ones(1, 2, 1, 1, dtype=torch.uint8)
    kept = Mask.blocks(matrix, 4)
    matrix.zero_()
    assert kept.dense(4, 4).all()


def test_refusals():
    x, (mask, _) = torch.randn(2, 37, 4, 8), by_head(BASE)
    for combine in (lambda: mask | Mask.causal(), lambda: mask & mask):
        with pytest.raises(ValueError, match="combine the matrices"):
            combine()
    for given, options, message in (
        (by_head(BASE.but(heads=2))[0], {}, r"\(batch or 1, heads or 1\) = \(2, 4\)"),
        (flex(BASE.but(batch=3))[0], {}, r"\(batch or 1, heads or 1\) = \(2, 4\)"),
        (by_head(BASE.but(length=50))[0], {}, "the mask does not fit"),
        (flex(BASE.but(length=36))[0], {}, "the BlockMask is for 36 queries"),
        (by_head(BASE.but(device="meta"))[0], {}, "must be on cpu"),
        (mask, {"block": "cudnn"}, "takes no BlockMask"),
    ):
        with pytest.raises(ValueError, match=message):
            cp_kernels.attention(x, x, x, mask=given, **options)


@pytest.mark.extended
def test_compiled_code_takes_new_blocks_without_recompiling():
    def attend(query, key, value, mask, **options):
        return cp_kernels.attention(query, key, value, mask=Mask.blocks(mask, (8, 6)), **options)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for seed in range(2):
        mask, pairs = by_head(BASE.but(seed=seed))
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            check(BASE, mask._states.bool(), pairs, attention=compiled)
    check(BASE, *flex(BASE), attention=torch.compile(cp_kernels.attention, backend="aot_eager"))
