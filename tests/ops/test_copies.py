"""Pack, unpack and dense."""

import itertools

import pytest
import torch

from cp_kernels.ops import copy_jobs
from cp_kernels.plan.pieces import Packing, Piece, aligned
from tests.ops.tensors import LAYOUTS, assert_nothing_around, assert_same, place, random_values

GAP = 0xA5


def records(tensors, head_splits):
    """Ulysses' layout: for each destination, for each token and batch entry, its heads of every tensor."""
    pieces, size = [], 0
    for destination in range(len(head_splits[0]) - 1):
        heads = [splits[destination : destination + 2] for splits in head_splits]
        sizes = [
            aligned((stop - start) * t.shape[3] * t.element_size())
            for t, (start, stop) in zip(tensors, heads, strict=True)
        ]
        (batch, tokens), record = tensors[0].shape[:2], sum(sizes)
        for index, (start, stop) in enumerate(heads):
            if stop > start:
                pieces.append(Piece(index, 0, tokens, start, stop, size + sum(sizes[:index]), record, batch * record))
        size += tokens * batch * record
    return Packing(tuple(pieces), size)


def gathers(tensors, token_splits):
    """Token ranges of each tensor, one after another, aligned only to their elements."""
    pieces, size = [], 0
    for (start, stop), (index, tensor) in itertools.product(itertools.pairwise(token_splits), enumerate(tensors)):
        batch, _, heads, dim = tensor.shape
        size += -size % tensor.element_size()
        token = heads * dim * tensor.element_size()
        pieces.append(Piece(index, start, stop, 0, heads, size, (stop - start) * token, token))
        size += batch * (stop - start) * token
    return Packing(tuple(pieces), size)


def packed_by_definition(tensors, packing):
    buffer = torch.full((packing.size,), GAP, dtype=torch.uint8)
    for piece in packing.pieces:
        part = tensors[piece.tensor][:, piece.token_start : piece.token_stop, piece.head_start : piece.head_stop].cpu()
        for b, t in itertools.product(*map(range, part.shape[:2])):
            data = part.new_empty(part.shape[2:]).copy_(part[b, t]).view(-1).view(torch.uint8)
            buffer[piece.offset + b * piece.batch_stride + t * piece.token_stride :][: len(data)] = data
    return buffer


def check_pack(ops, tensors, packing):
    buffer = place(torch.full((packing.size,), GAP, dtype=torch.uint8, device=tensors[0].device), "contiguous")
    ops.pack(tensors, packing, buffer)
    assert_same(buffer.cpu(), packed_by_definition(tensors, packing))
    assert_nothing_around(buffer)
    return buffer


def check_round_trip(ops, values, packing, layouts):
    buffer = check_pack(ops, [place(*each) for each in zip(values, layouts, strict=False)], packing)
    unpacked = [place(torch.zeros_like(tensor), layout) for tensor, layout in zip(values, layouts, strict=False)]
    ops.unpack(buffer, packing, unpacked)
    assert_same(unpacked, values)
    for tensor in unpacked:
        assert_nothing_around(tensor)


def test_the_buffer_is_destination_token_batch_head(ops, device):
    tensor = torch.arange(2 * 3 * 4 * 4.0, device=device).view(2, 3, 4, 4)
    buffer = check_pack(ops, [tensor], records([tensor], [(0, 2, 4)]))
    assert_same(buffer.view(torch.float32), tensor.view(2, 3, 2, 2, 4).permute(2, 1, 0, 3, 4).flatten())


@pytest.mark.parametrize("turn", range(len(LAYOUTS)))
def test_uneven_heads_of_five_tensors(ops, device, turn):
    kinds = [
        (5, 16, torch.bfloat16),
        (2, 16, torch.bfloat16),
        (2, 12, torch.float16),
        (5, 1, torch.bool),
        (5, 3, torch.float32),
    ]
    values = [random_values((2, 5, heads, dim), dtype, device) for heads, dim, dtype in kinds]
    splits = [(0, 2, 5, 5), (0, 1, 2, 2), (0, 0, 2, 2), (0, 2, 5, 5), (0, 2, 4, 5)]
    check_round_trip(ops, values, records(values, splits), LAYOUTS[turn:] + LAYOUTS)


@pytest.mark.parametrize("turn", range(len(LAYOUTS)))
def test_token_ranges_of_tensors_that_share_only_their_length(ops, device, turn):
    kinds = [((2, 9, 3, 8), torch.float16), ((1, 9, 1, 1), torch.bool), ((3, 9, 2, 3), torch.float64)]
    values = [random_values(*kind, device) for kind in kinds]
    check_round_trip(ops, values, gathers(values, (0, 1, 6, 9)), LAYOUTS[turn:] + LAYOUTS)


def test_pieces_of_several_tiles(ops, device):
    values = [random_values((2, 43, heads, 128), torch.bfloat16, device) for heads in (3, 2)]
    check_round_trip(ops, values, records(values, [(0, 2, 3), (0, 1, 2)]), ("fused", "heads_first"))


def test_one_broadcast_head_goes_to_every_destination(ops, device):
    mask = random_values((1, 6, 1, 1), torch.bool, device).expand(2, 6, 1, 1)
    check_pack(ops, [mask], Packing(tuple(Piece(0, 0, 6, 0, 1, 13 * rank, 1, 2) for rank in range(3)), 39))


def test_nothing_to_copy(ops, device):
    tensor = torch.empty(2, 0, 3, 8, device=device)
    check_round_trip(ops, [tensor], Packing((), 0), ["contiguous"])


def test_one_packing_serves_tensors_of_other_strides_and_alignments(ops, device):
    values = [random_values((2, 3, 2, 8), torch.float16, device)]
    packing = records(values, [(0, 1, 2)])
    for layout in ("contiguous", "misaligned", "heads_first"):
        check_round_trip(ops, values, packing, [layout])


def test_a_piece_too_large_for_32_bit_indices_is_split(kernel_ops, device, monkeypatch):
    monkeypatch.setattr(copy_jobs, "_MAX_UNITS", 50)
    values = [random_values((2, 7, 3, 5), torch.float16, device)]
    packing = gathers(values, (0, 7))
    check_round_trip(kernel_ops, values, packing, ["reversed"])
    geometries = copy_jobs.geometries_of([*values, torch.empty(packing.size, dtype=torch.uint8)])
    assert copy_jobs.packing_jobs(packing, geometries, False).rows.host[:, 2].max() <= 50


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (Piece(0, 0, 4, 0, 2, 0, 0, 32), "outside its tensor"),
        (Piece(0, 0, 3, 1, 3, 0, 0, 32), "outside its tensor"),
        (Piece(0, 0, 3, 0, 2, 4, 0, 32), "outside the buffer"),
        (Piece(0, 0, 3, 0, 2, -4, 0, 32), "outside the buffer"),
    ],
)
def test_a_piece_out_of_bounds_is_refused(kernel_ops, device, piece, message):
    tensor, buffer = torch.zeros(1, 3, 2, 4, device=device), torch.zeros(96, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=message):
        kernel_ops.pack([tensor], Packing((piece,), 96), buffer)


def check_dense(ops, *tensors):
    results = ops.dense(*tensors)
    assert_same(results, tensors)
    for result in results:
        assert result.stride() == torch.empty(result.shape).stride() and result.data_ptr() % 16 == 0
    return results


def test_dense_copies_any_layout(ops, device):
    values = random_values((2, 5, 3, 8), torch.bfloat16, device)
    lse = place(random_values((2, 5, 3), torch.float32, device), "heads_first")
    dout_of_a_sum = torch.ones((), device=device).expand(values.shape)
    check_dense(ops, *(place(values, layout) for layout in LAYOUTS), lse, dout_of_a_sum, values[:, :0].transpose(0, 2))


def test_dense_mends_the_strides_of_single_entries_without_a_copy(ops, device):
    plain = random_values((2, 5, 3, 8), torch.float32, device)
    one_head = random_values((1, 1, 5, 8), torch.float32, device).transpose(1, 2)
    results = check_dense(ops, plain, one_head, plain[:1, :2])
    assert results[0] is plain
    assert [result.data_ptr() for result in results[1:]] == [one_head.data_ptr(), plain.data_ptr()]


def test_dense_launches_once(kernel_ops, device, monkeypatch):
    launches, launch = [], kernel_ops._launch_copy
    monkeypatch.setattr(kernel_ops, "_launch_copy", lambda *arguments: launches.append(launch(*arguments)))
    values = random_values((2, 5, 3, 8), torch.float16, device)
    check_dense(kernel_ops, place(values, "heads_first"), values, place(values.float(), "stepped"))
    assert len(launches) == 1
