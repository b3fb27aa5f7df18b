"""Memory is flat over steps and over ranks, and linear in the length."""

import gc
import mmap
import random
import sys
import time
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import cp_kernels
from bench.meter import Meter
from cp_kernels import Sharding
from cp_kernels.blocks import blockwise
from cp_kernels.parallel import network
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import Transfer
from cp_kernels.plan import hardware
from cp_kernels.plan.balance import in_rank_order
from cp_kernels.plan.cost import CostModel, Sizes
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.ring import RingPlan
from tests.choices import Choice
from tests.ranks import make_mesh, run_ranks


def step(sharding, layers=1, head_dim=8, training=True, **options):
    x = torch.randn(1, sharding.local_length, 2, head_dim, requires_grad=training)
    for _ in range(layers):
        x = cp_kernels.attention(x, x, x, sharding=sharding, **options)
    if training:
        x.sum().backward()


def peak_bytes(*args, **options):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(*args, **options)
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max().item()
    )


def live_tensors():
    """The fewest of several counts: gloo's thread drops a collective's buffers after it ends, once it gets the GIL."""
    counts = []
    for _ in range(5):
        time.sleep(0.05)
        counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    return min(counts)


def check_flat_over_steps():
    meshes = make_mesh(2, 1), make_mesh(1, 2)
    gc.disable()  # nothing may depend on a cycle being collected
    counts = []
    for index in range(20):
        step(Sharding.balanced(16, meshes[index % 2]), layers=24, causal=True)
        counts += [live_tensors()] if index in (1, 19) else []
    assert counts[0] == counts[1], counts

    sizes = []
    calls = [(length, width) for length in range(30, 80) for width in range(1, 21)]
    random.Random(0).shuffle(calls)
    for index, (length, width) in enumerate(calls):  # none repeats, and there are more than any cache holds
        step(Sharding.contiguous(length, meshes[index % 2]), head_dim=width, window=(None, width))
        if index in (599, 999):
            for each in range(100, 164):  # tapes differ in size, so the caches are to hold the same ones both times
                step(Sharding.contiguous(each, meshes[each % 2]))
            gc.collect()  # empties the interpreter's free lists
            sizes.append((sys.getallocatedblocks(), live_tensors()))
    (blocks, tensors), (later_blocks, later_tensors) = sizes
    assert later_blocks - blocks < 1000, sizes  # one leaked plan a step would be many times that
    assert later_tensors == tensors


@pytest.mark.slow
def test_flat_over_steps():
    run_ranks(2, check_flat_over_steps, nccl_rules=False)  # the recording grows with each step


def most_bytes_of_plans():
    """Blocks are planned and cut as in a real call, and not computed."""
    x, draw = torch.ones(1, 100_000, 1, 1), random.Random(0)

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    sizes = []
    with mock.patch.multiple(blockwise._Forward, step=lambda *_: None, finish=lambda _: (x, x[..., 0].mT)):
        for documents in [2] + [10_000] * 64:
            boundaries = [0, *sorted(draw.sample(range(1, x.shape[1]), documents - 1)), x.shape[1]]
            sharding = Sharding.balanced(x.shape[1], None, cu_seqlens=boundaries)
            cp_kernels.attention(x, x, x, sharding=sharding, causal=True, cu_seqlens=boundaries)
            sizes.append(resident())
    return max(sizes) - sizes[0]


@pytest.mark.slow
def test_plans_are_bounded_by_size():
    assert run_ranks(1, most_bytes_of_plans)[0] < 100e6


def ring_peaks(world):
    sharding = Sharding.contiguous(64 * world, make_mesh(world))
    step(sharding)  # opens the group
    return [peak_bytes(sharding, head_dim=128, training=training, schedule="ring") for training in (False, True)]


def test_flat_over_ranks():
    """Forward has all of its buffers in use from 3 ranks on. Backward, whose dK/dV return two steps later, from 5."""
    forward, training = zip(*(run_ranks(world, ring_peaks, world)[0] for world in (2, 4, 5, 8)), strict=True)
    assert forward[0] <= forward[1] == forward[3]
    assert training[0] <= training[1] <= training[2] == training[3]


class Hoarder:
    """A transport that never lets go of what it receives into, as torch's allocator does while a GPU lags behind."""

    rank = 0

    def __init__(self, hoards=True):
        self.hoards, self.storages, self.abandoned = hoards, {}, 0

    def exchange(self, sends, receives):
        for _, tensor in receives:
            tensor.zero_()
            if self.hoards:
                self.storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        self.abandoned += 1
        return Transfer([self], [tensor for _, tensor in (*sends, *receives)], (), on_stream=True)

    def wait(self):
        self.abandoned -= 1


def run_alone(transport, ring, choice, dtype=torch.float32):
    """Rank 0's forward and backward, with 64 tokens and 4 heads of 32."""
    grid = Grid(ring=ring, ring_group="alone")
    x = torch.randn(1, 64, 4, 32, dtype=dtype, requires_grad=True)
    with choice.forced(), network.using(grid, network.Network(transport, None, hardware.CPU)), Meter() as meter:
        cp_kernels.attention(x, x, x, sharding=Sharding.contiguous(64 * ring, grid)).backward(x)
    return meter.peak_bytes, 2 * x.nbytes


@pytest.mark.parametrize(
    ("choice", "peers"), [(Choice(), 2 + 2 + 1), (Choice(width=2), 4 + 4 + 2), (Choice(2, 2, 4), (6 + 6 + 4) / 4)]
)
def test_receive_buffers_are_reused(choice, peers):
    """Forward's and backward's K/V and the dK/dV have a few buffers each, however long the ring is."""
    for ring in (9, 33):
        transport = Hoarder()
        _, keys_and_values = run_alone(transport, ring, choice)
        assert sum(storage.nbytes() for storage in transport.storages.values()) == peers * keys_and_values


@pytest.mark.parametrize("choice", [Choice(), Choice(4, 2), Choice(2, 1, 2), Choice(4, 2, 4)], ids=str)
def test_the_cost_models_bound_holds(choice):
    peak, keys_and_values = run_alone(Hoarder(hoards=False), 8, choice)
    layout, staging = in_rank_order([64] * 8), choice.staging(8, 4)
    schedule = RingPlan(layout, layout, Visibility(), 0).schedule(staging, backward=True)
    bound = CostModel(hardware.CPU, backward=True).ring_bytes(schedule, staging, Sizes(1, 4, 4, 32, 32, 4))
    results = 2 * keys_and_values
    assert bound / 2 <= peak <= bound + results


def test_a_failure_leaves_no_buffer_to_a_transfer_on_a_stream():
    transport = Hoarder()
    with (
        mock.patch("cp_kernels.blocks.aten.cpu_flash.KERNEL.run_forward", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        run_alone(transport, 8, Choice(4, 2))
    assert transport.storages and not transport.abandoned


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (400, 0)}, {"softcap": 5.0}], ids=str)
def test_linear_in_the_length(options):
    usual, tenfold = (
        peak_bytes(Sharding.contiguous(n, None), key_mask=torch.ones(1, n, dtype=torch.bool), **options)
        for n in (512, 5120)
    )
    assert tenfold <= 11 * usual


def ulysses_peaks():
    sharding, peaks = Sharding.contiguous(64, make_mesh(1, 2)), []
    step(sharding)  # opens the group
    for groups in (2, 16):
        with Choice(ulysses_groups=groups).forced(), Meter() as meter:
            x = torch.randn(1, 32, 32, 128, requires_grad=True)
            cp_kernels.attention(x, x, x, sharding=sharding).sum().backward()
        peaks.append(meter.peak_bytes / x.nbytes)
    return peaks


def test_ulysses_holds_the_buffers_of_two_groups_only():
    few, many = run_ranks(2, ulysses_peaks)[0]
    assert many < 9 + 3 < few  # x, out, the saved q, k, v and out, and the gradients are 9; all their buffers 6 more


def check_ulysses_lets_go_of_its_inputs():
    x = torch.randn(1, 4, 2, 8, requires_grad=True) * 2
    out = cp_kernels.attention(x, x, x, sharding=Sharding.contiguous(8, make_mesh(1, 2)))
    storage = weakref.ref(x.untyped_storage())
    del x
    assert storage() is None
    out.sum().backward()


def test_ulysses_lets_go_of_its_inputs():
    run_ranks(2, check_ulysses_lets_go_of_its_inputs)


def test_auto_takes_one_peer_at_a_time_with_a_bias(caplog):
    grid, x = Grid(ring=4, ring_group="alone"), torch.randn(1, 16, 2, 16)
    fast_links = network.Network(Hoarder(hoards=False), None, hardware.H100)
    with network.using(grid, fast_links), caplog.at_level("DEBUG", logger="cp_kernels"):
        for bias in (None, torch.zeros(1, 1, 16, 64)):
            cp_kernels.attention(x, x, x, sharding=Sharding.contiguous(64, grid), bias=bias)
    assert [record.schedule.split()[0] for record in caplog.records] == ["staged", "ring"]
