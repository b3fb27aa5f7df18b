"""`Mask` as users build and pass it. Its results on every mesh and kernel are in `cases.MASKS` and the drawn calls."""

import copy
import pickle
from functools import reduce
from operator import or_
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask

import cp_kernels
from cp_kernels import Mask, Sharding
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.diagnostics.reference import error_ratios
from cp_kernels.runtime.spec import MaskSpec, decode_mask
from tests import masks
from tests.cases import Case, check_case, whole_inputs
from tests.marks import extended, slow
from tests.nccl_rules import Batch
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.integers(0, 70), st.integers(0, 70) | st.none(), st.data())
def test_dense_is_the_matrix_that_was_described(queries, keys, data):
    keys = queries if keys is None else keys
    description = data.draw(masks.descriptions(queries, keys))
    assert torch.equal(masks.build(description).dense(queries, keys), masks.matrix(description, queries, keys))


def test_a_matrix_wider_than_a_word_and_a_long_union():
    description = masks.random_blocks(5, 190, (1, 1))
    assert torch.equal(masks.build(description).dense(5, 190), masks.matrix(description, 5, 190))
    squares = reduce(or_, (Mask.rectangles([(at, at + 1, at, at + 1)]) for at in range(1500)))
    assert torch.equal(squares.dense(1500, 1500), torch.eye(1500, dtype=torch.bool))


@pytest.mark.parametrize("squares", [250, 1000, 4000])
def test_overlapping_rectangles_take_few_calls_and_no_more_pairs_than_a_dense_bias(squares):
    mask, x = masks.build(masks.random_squares(2048, 32, squares)), torch.randn(1, 2048, 1, 8)
    with mock.patch.object(cpu_flash.KERNEL, "run_forward", wraps=cpu_flash.KERNEL.run_forward) as kernel:
        out = cp_kernels.attention(x, x, x, mask=mask)
    blocks = [call.args[0].block for call in kernel.call_args_list]
    assert 0 < len(blocks) <= 8 and sum(block.pairs for block in blocks) <= 2048**2
    torch.testing.assert_close(out, cp_kernels.attention(x, x, x, bias=mask.dense(2048, 2048)))


def test_masks_are_values():
    matrix = torch.eye(3, dtype=torch.bool)
    mask, same = (Mask.causal() & (Mask.blocks(matrix, 4) | Mask.rectangles([(0, 9, 0, 1)])) for _ in range(2))
    before = mask.dense(9, 9)
    matrix.fill_(True)
    assert torch.equal(mask.dense(9, 9), before)
    assert len({mask, same, pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)}) == 1
    assert mask != Mask.causal() and mask != "causal"
    assert repr(mask) == "Mask.causal() & (Mask.blocks(<3 of 3 x 3>, (4, 4)) | Mask.rectangles([(0, 9, 0, 1)]))"
    with pytest.raises(AttributeError):
        mask._program = None
    with pytest.raises(TypeError, match="unsupported operand"):
        mask & matrix
    with pytest.raises(TypeError, match="no truth value"):
        (mask and same).dense(9, 9)


def test_input_as_people_pass_it():
    corners, matrix = [(0, 4, 1, 3), (2, 8, 0, 1)], [[True, False], [True, True]]
    for given_corners in (torch.tensor(corners, dtype=torch.int32), np.array(corners), iter(map(list, corners))):
        assert Mask.rectangles(given_corners) == Mask.rectangles(corners)
    flex = create_block_mask(lambda b, h, q, k: k <= q, None, None, 256, 256, device="cpu")
    for given_matrix in (flex.to_dense(), np.array(matrix[::-1], dtype=np.uint8)[::-1], torch.tensor(matrix).mT.mT):
        assert Mask.blocks(given_matrix, flex.BLOCK_SIZE) == Mask.blocks(matrix, np.int64(128))
    assert Mask.window(-1, np.int32(0)) == Mask.causal()
    assert Mask.documents(torch.tensor([0, 3, 8], dtype=torch.int32)) == Mask.documents(np.array([0, 3, 8]))


def test_a_mask_that_the_keywords_can_say_takes_their_path():
    mask = Mask.causal() & Mask.documents([0, 3, 8]) & Mask.window(2, None)
    assert decode_mask(*MaskSpec(program=mask._program).key()) == decode_mask(
        *MaskSpec(2, 0, torch.tensor([0, 3, 8])).key()
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mask.rectangles([(0, 4, 0)]), r"\(q_start, q_stop, k_start, k_stop\)"),
        (lambda: Mask.rectangles((0, 4, 0, 4)), "must be a list of"),
        (lambda: Mask.rectangles([(0, 4.0, 0, 4)]), "in integers"),
        (lambda: Mask.rectangles([(0, 4, 0, -1)]), r"has \(0, 4, 0, -1\)"),
        (lambda: Mask.blocks(torch.zeros(2, 2), 4), "must be bool"),
        (lambda: Mask.blocks(torch.ones(3, 2, 2, dtype=torch.bool), 4), r"\(batch or 1, heads or 1, query blocks"),
        (lambda: Mask.blocks([[0, -10000]], 4), "as in an additive mask"),
        (lambda: Mask.blocks([[True]], 0), "positive int"),
        (lambda: Mask.documents([0, 5, 3]), "boundaries, not lengths"),
        (lambda: Mask.window(-2, 0), "window is"),
        (lambda: Mask.causal().dense(2**31, 1), r"fewer than 2\^31"),
    ],
)
def test_bad_masks_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def _misfits():
    for mesh in (make_mesh(2, 1), make_mesh(1, 2)):
        sharding, x = Sharding.contiguous(8, mesh), torch.randn(1, 4, 2, 8)
        for mask, message in (
            (Mask.rectangles([(0, 9, 0, 4)]), r"mask does not fit: Mask.rectangles has \(0, 9, 0, 4\)"),
            (Mask.causal() | Mask.blocks([[True]], 4), r"mask does not fit.*shape \(1, 1\).*need \(2, 2\)"),
            (Mask.causal() | Mask.documents([0, 4]), "whole sequence's length, 8, or the mask does not fit"),
        ):
            with recording() as traffic, pytest.raises(ValueError, match=message):
                cp_kernels.attention(x, x, x, sharding=sharding, mask=mask)
            assert traffic == []
            with pytest.raises(ValueError, match=message):
                Sharding.balanced(8, mesh, mask=mask)
        with pytest.raises(TypeError, match=r"mask is a Tensor.*key_mask"):
            cp_kernels.attention(x, x, x, sharding=sharding, mask=torch.ones(8, 8, dtype=torch.bool))
        rectangles = [(0, 1, 0, 1)] * 40 + [(0, 8, 0, 2 + dist.get_rank())]
        with pytest.raises(ValueError, match=r"disagree on mask .*\(0, 8, 0, 2\) on ranks \[0\], \(0, 8, 0, 3\) on"):
            cp_kernels.attention(x, x, x, sharding=sharding, mask=Mask.rectangles(rectangles))
        check_case(Case(), mesh)


def test_a_mask_that_does_not_fit_or_differs_is_refused_before_anything_is_sent():
    run_ranks(2, _misfits)


def _bytes_sent():
    """Rank 1 sees 3 of rank 0's keys, and rank 0 none of rank 1's."""
    sharding, x = Sharding.contiguous(64, make_mesh(2)), torch.randn(1, 32, 2, 8)
    mask = Mask.documents([0, 32, 64]) | Mask.rectangles([(40, 50, 4, 6), (60, 64, 20, 21)])
    with recording() as traffic:
        cp_kernels.attention(x, x, x, sharding=sharding, mask=mask)
    return sum(size for batch in traffic if isinstance(batch, Batch) for _, size in batch.sends)


def test_keys_that_a_rank_does_not_see_are_not_sent():
    assert run_ranks(2, _bytes_sent) == [3 * 2 * (2 * 8 * 4), 0]


def _check_compiled(attend, description, sharding, *arguments):
    (*whole, dout), _ = whole_inputs(Case(length=sharding.length))
    leaves = [sharding.split(x).requires_grad_() for x in whole]
    out = attend(*leaves, *arguments)
    local = out.detach(), *torch.autograd.grad(out, leaves, sharding.split(dout))
    results = dict(zip(("out", "dq", "dk", "dv"), map(sharding.gather, local), strict=True))
    visible = masks.matrix(description, sharding.length, sharding.length)
    assert all(ratio <= 1 for ratio in error_ratios(results, *whole, dout, visible=visible).values()), description


def _compiled(backend):
    mesh, counter = make_mesh(2), CompileCounterWithBackend(backend)

    @torch.compile(backend=counter, fullgraph=True)
    def attend(query, key, value, mask, sharding):
        return cp_kernels.attention(query, key, value, mask=mask, sharding=sharding)

    for description in (
        masks.CAUSAL,
        ("rectangles", ()),
        ("|", ("window", 3, 0), ("rectangles", ((0, 24, 0, 2), (5, 15, 5, 15)))),
        ("&", masks.random_blocks(24, 24, (4, 4)), ("documents", (0, 9, 24))),
    ):
        mask = pickle.loads(pickle.dumps(masks.build(description)))  # as a data loader's worker sends it
        sharding = Sharding.balanced(24, mesh, mask=mask)
        _check_compiled(attend, description, sharding, mask, sharding)
    assert counter.frame_count == 1

    @torch.compile(backend=counter, fullgraph=True)
    def build_and_attend(query, key, value, spans, matrix, positions):
        mask = (Mask.causal() | Mask.rectangles(spans) | Mask.rectangles([(0, 24, 0, 1)])) & Mask.blocks(matrix, 4)
        return cp_kernels.attention(query, key, value, mask=mask, sharding=Sharding.from_positions(positions, mesh))

    for seed in range(2):
        spans, blocks = ((seed, 9, 3, 12 + seed),), masks.random_blocks(24, 24, (4, 4), 0.7, seed)
        description = "&", ("|", masks.CAUSAL, ("rectangles", (*spans, (0, 24, 0, 1)))), blocks
        positions = torch.randperm(24).view(2, 12)
        arguments = torch.tensor(spans), torch.tensor(blocks[1]), positions
        _check_compiled(build_and_attend, description, Sharding.from_positions(positions, mesh), *arguments)
    assert counter.frame_count == 2


@pytest.mark.parametrize("backend", [*extended("aot_eager"), *slow("inductor")])
def test_a_new_mask_does_not_recompile(backend):
    run_ranks(2, _compiled, backend)
