"""What is sent, and in what order."""

from unittest import mock

import pytest
import torch

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.parallel import ulysses
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.records import PackedField, Records, TokenCounts
from cp_kernels.parallel.transport import Group
from cp_kernels.plan.heads import assign_heads
from tests import cases
from tests.cases import Case, check_case
from tests.nccl_rules import Batch, Collective, recording, replay
from tests.ranks import make_mesh, run_ranks

AWKWARD = [
    Case(length=3, heads=3),
    Case(length=29, kv_length=11, causal=True, heads=9, kv_heads=3),
    Case(length=41, window=(2, 0), key_mask="bool"),
    Case(length=41, causal=True, layout="shuffled", cu_seqlens=(0, 9, 10, 41)),
    cases.EVERYTHING,
]


def record_awkward_calls(world):
    with recording() as queue, mock.patch.object(ulysses, "_PIPELINE_FROM", 0):
        for ring in (ring for ring in range(1, world + 1) if world % ring == 0):
            mesh = make_mesh(ring, world // ring)
            for case in AWKWARD:
                check_case(case, mesh)
    return queue


@pytest.mark.parametrize("world", range(2, 9))
def test_traffic_obeys_nccl(world):
    queues = run_ranks(world, record_awkward_calls, world)
    assert all(queue[0].kind == "all_reduce" for queue in queues)
    assert all(any(isinstance(entry, Batch) for entry in queue) for queue in queues)
    replay(queues)


def test_the_replay_catches_what_gloo_forgives():
    with pytest.raises(AssertionError, match="deadlock"):
        replay([[Batch([(1 - rank, 4)], []), Batch([], [(1 - rank, 4)])] for rank in range(2)])
    with pytest.raises(AssertionError, match="sizes differ"):
        replay([[Batch([(1, 4), (1, 8)], [])], [Batch([], [(0, 8), (0, 4)])]])
    with pytest.raises(AssertionError, match="deadlock"):
        first, second = Collective("all_reduce", (0, 1)), Collective("all_to_all", (0, 1))
        replay([[first, second], [second, first]])


def traffic(mesh, heads=4, kv_heads=4, make=Sharding.contiguous, **options):
    """This rank's forward and backward traffic, for 8 tokens a rank and heads of 64 bytes."""
    sharding = make(8 * mesh.size(), mesh)
    query, key, value = (torch.randn(1, 8, count, 16, requires_grad=True) for count in (heads, kv_heads, kv_heads))
    cp_kernels.attention(query, key, value, sharding=sharding, **options)
    with recording() as forward:
        out = cp_kernels.attention(query, key, value, sharding=sharding, **options)
    with recording() as backward:
        (out[0] if options.get("return_lse") else out).sum().backward()
    return forward, backward


def sent_heads(queue):
    """In units of one head of one token."""
    return sum(size for batch in queue for _, size in batch.sends) / 64


def check_only_what_is_needed_is_sent():
    ring, rank = make_mesh(ring=4), torch.distributed.get_rank()
    forward, backward = traffic(ring, kv_heads=1)
    assert (sent_heads(forward), sent_heads(backward)) == (3 * 2 * 8, 2 * 3 * 2 * 8)
    assert sent_heads(traffic(ring, kv_heads=1, causal=True)[0]) == (3 - rank) * 2 * 8
    assert sent_heads(traffic(ring, kv_heads=1, window=(3, 0))[0]) == (2 * 3 if rank < 3 else 0)
    assert traffic(ring, cu_seqlens=[0, 8, 16, 24, 32]) == ([], [])

    for heads, kv_heads in ((4, 4), (9, 3), (8, 2)):
        forward, backward = traffic(make_mesh(ulysses=4), heads, kv_heads, return_lse=heads == 9)
        assert [call.kind for call in forward] == [call.kind for call in backward] == ["all_to_all"] * 2
    assert forward[0].sent == [8 * (2 + 1 + 1) * 64] * 4  # two query heads, and one of K and of V


def test_only_what_is_needed_is_sent():
    run_ranks(4, check_only_what_is_needed_is_sent)


def check_exchanged_tensor():
    grid = Grid.of(make_mesh(ulysses=2))
    whole = torch.arange(2 * 7 * 3 * 2.0).view(2, 7, 3, 2)
    group, ops = Group(grid.ulysses_group, whole.device), cp_kernels.ops.select_ops("auto", whole.device)
    payload = [PackedField(whole.tensor_split(2, dim=1)[grid.rank])]
    records = Records(payload, assign_heads(3, 3, 2, 1)[0], TokenCounts((4, 3), (4, 3)), group, ops)
    buffer, (transfer,) = records.to_heads()
    transfer.wait()
    assert torch.equal(records.views(buffer)[0], whole.tensor_split(2, dim=2)[grid.rank])


def test_the_exchanged_tensor_is_every_token_of_a_ranks_heads():
    run_ranks(2, check_exchanged_tensor)
