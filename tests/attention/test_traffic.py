"""What is sent, and in what order."""

from contextlib import nullcontext

import pytest
import torch

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.payload import Payload
from cp_kernels.parallel.pipeline import arriving
from cp_kernels.parallel.records import TokenCounts, records_of
from cp_kernels.parallel.transport import GroupTransport, untracked
from cp_kernels.plan.heads import assign_heads
from tests import cases
from tests.cases import Case, check_case, run_case
from tests.choices import IN_GROUPS, Choice
from tests.marks import extended, slow
from tests.nccl_rules import Batch, Collective
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording

AWKWARD = [
    Case(length=3, heads=3),
    Case(length=29, kv_length=11, causal=True, heads=9, kv_heads=3),
    Case(length=41, window=(2, 0), key_mask="bool"),
    Case(length=41, causal=True, layout="shuffled", cu_seqlens=(0, 9, 10, 41)),
    Case(length=17, batch=9, heads=2, causal=True, layout="shuffled", key_mask="bool"),  # many messages in a wide step
    cases.EVERYTHING,
]


def record_awkward_calls(world):
    with recording() as queue:
        for ring in (ring for ring in range(1, world + 1) if world % ring == 0):
            mesh = make_mesh(ring, world // ring)
            for case in AWKWARD:
                for choice in (Choice(ulysses_groups=4), IN_GROUPS) if ring > 1 else (IN_GROUPS,):
                    with choice.forced():
                        check_case(case, mesh)
    return queue


@pytest.mark.parametrize("world", [2, 3, *extended(4, 5), *slow(6, 7, 8)])
def test_traffic_obeys_nccl(world):
    """`run_ranks` replays it."""
    queues = run_ranks(world, record_awkward_calls, world)
    assert all(queue[0].kind == "all_reduce" for queue in queues)
    assert all(any(isinstance(entry, Batch) for entry in queue) for queue in queues)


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


def sent_bytes(case, mesh, choice=None):
    with recording() as queue, choice.forced() if choice else nullcontext():
        run_case(case, mesh)
    batches = sum(size for entry in queue if isinstance(entry, Batch) for _, size in entry.sends)
    return batches + sum(sum(entry.sent or ()) for entry in queue if isinstance(entry, Collective))


def check_no_schedule_sends_more():
    for mesh in (make_mesh(4, 1), make_mesh(1, 4)):
        for case in (*AWKWARD[:-1], Case(heads=16, kv_heads=4, key_mask="bool", bias=(False, False))):
            case = case.but(return_lse=False)  # whose few bytes a token are padded in each group
            one_at_a_time = sent_bytes(case, mesh, Choice())
            assert sent_bytes(case.but(schedule="staged"), mesh) == one_at_a_time
            assert sent_bytes(case, mesh, IN_GROUPS) == sent_bytes(case, mesh, Choice(key_parts=3)) == one_at_a_time


@pytest.mark.extended
def test_no_schedule_sends_more_than_one_peer_at_a_time():
    run_ranks(4, check_no_schedule_sends_more)


def check_stages_of_eight():
    with recording() as queue:
        forward, backward = traffic(make_mesh(ring=8), schedule="staged")
    assert [entry.kind for entry in queue if isinstance(entry, Collective)] == ["all_reduce"] * 2  # the first call's
    peers = [[len({peer for peer, _ in batch.receives}) for batch in batches] for batches in (forward, backward)]
    assert peers == [[3, 4], [3, 4, 3, 4]]


def test_a_staged_ring_of_eight_takes_three_peers_and_then_four():
    run_ranks(8, check_stages_of_eight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool])
def test_an_untracked_tensor_is_the_same_memory_in_a_foreign_storage(dtype):
    rows = torch.zeros(2, 9, 4, dtype=dtype, requires_grad=dtype.is_floating_point)[1, 3:]
    alias = untracked(rows)
    assert (alias.data_ptr(), alias.shape, alias.dtype) == (rows.data_ptr(), rows.shape, dtype)
    assert alias.is_contiguous() and not alias.untyped_storage().resizable()  # it has no allocator


def check_exchanged_tensor():
    grid = Grid.of(make_mesh(ulysses=2))
    whole = torch.arange(2 * 7 * 3 * 2.0).view(2, 7, 3, 2)
    transport, ops = GroupTransport(grid.ulysses_group, whole.device), cp_kernels.ops.select_ops("auto", whole.device)
    payload = Payload(query=whole.tensor_split(2, dim=1)[grid.rank])
    (received,) = arriving(records_of(payload, assign_heads(3, 3, 2, 1), TokenCounts((4, 3), (4, 3)), transport, ops))
    assert torch.equal(received.query, whole.tensor_split(2, dim=2)[grid.rank])


def test_the_exchanged_tensor_is_every_token_of_a_ranks_heads():
    run_ranks(2, check_exchanged_tensor)
