"""Ranks that drift apart: in their calls' order, their threads, their shardings, or by a failure."""

import itertools
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.parallel.buffers import ReceiveBuffers
from cp_kernels.peers import sockets, waiting
from tests.cases import Case, check_case, run_case
from tests.choices import Choice
from tests.drift import by_rank
from tests.known import Known
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording
from tests.transformers_models.zoo import build, tokens


def attend(sharding, x=None, attention=cp_kernels.attention, **options):
    x = torch.ones(2, sharding.local_length, 2, 8, requires_grad=True) if x is None else x
    return attention(x, x, x, sharding=sharding, **options)


def check_order_of_calls():
    rank, sharding = dist.get_rank(), Sharding.contiguous(8, mesh := make_mesh(2))
    outs, whole = [attend(sharding), attend(sharding)], sharding.gather(torch.ones(2, 4, requires_grad=True))
    with recording() as traffic:
        with pytest.raises(ValueError, match=r"backward on ranks \[0\], attention's forward on ranks \[1\]"):
            attend(sharding) if rank else outs[0].sum().backward(retain_graph=True)
        with pytest.raises(ValueError, match="which forward this is the backward of"):
            outs[rank].sum().backward()
        with pytest.raises(ValueError, match=r"gather's backward on ranks \[0\], gather on ranks \[1\]"):
            sharding.gather(torch.ones(2, 4)) if rank else whole.sum().backward()
        with pytest.raises(ValueError, match=r"cu_seqlens .first at index 98: 0 on ranks \[0\], 1 on"):
            attend(sharding, cu_seqlens=[0] * 98 + [rank, 8])
    assert traffic == []
    check_case(Case(), mesh)


def check_shardings():
    rank, sharding = dist.get_rank(), Sharding.contiguous(8, mesh := make_mesh(2))
    odd = Sharding.balanced(8, mesh) if rank else sharding
    with pytest.raises(ValueError, match="disagree on sharding"):
        odd.gather(torch.ones(2, 4))
    with pytest.raises(ValueError, match="must be this rank's part"):
        sharding.gather(torch.ones(2, 4 + rank))
    for use in (lambda x: attend(sharding, x), lambda x: cp_kernels.attention(x, x, x, mesh=mesh), sharding.gather):
        local = odd.split(torch.ones(2, 8, 2, 8))
        with recording() as traffic, pytest.raises(ValueError, match=r"sharding of an earlier split .ranks \[1\]"):
            use(local)
        assert traffic == []

    copied = [replace(sharding, grid=by_rank(sharding.grid)[0])]  # as if it could not find its place
    for use in (lambda: attend(copied[0]), lambda: copied[0].gather(torch.ones(2, 4))):
        with pytest.raises(ValueError, match="built on this rank"):
            use()
    if rank:
        with pytest.raises(ValueError, match="not built on this rank"):
            copied[0].positions()
    else:
        assert Sharding.contiguous(6, mesh).positions().tolist() == [0, 1, 2]  # a split on one rank alone is fine
    check_case(Case(), mesh)


def check_compiled_calls():
    sharding = Sharding.contiguous(8, mesh := make_mesh(1, 2))
    compiled = torch.compile(cp_kernels.attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="causal"):
        attend(sharding, attention=compiled, causal=dist.get_rank() == 1)
    out = attend(sharding, attention=compiled, causal=True)
    with pytest.raises(ValueError, match="attention's backward on ranks"):
        attend(sharding) if dist.get_rank() else out.sum().backward()
    check_case(Case(), mesh)


def check_two_threads():
    """The ranks' threads take their turns in opposite orders, and then in any."""
    sharding = Sharding.contiguous(8, mesh := make_mesh(2))
    wholes = torch.randn(2, 1, 8, 2, 8)

    def work(index, turns, calls, outcomes):
        local = wholes[index][:, 4 * dist.get_rank() :][:, :4]
        heads_first = wholes[index].transpose(1, 2)
        expected = scaled_dot_product_attention(local.transpose(1, 2), heads_first, heads_first).transpose(1, 2)
        turns[index].wait()
        for _ in range(calls):
            try:
                outcomes.append("exact" if torch.allclose(attend(sharding, local), expected, atol=1e-5) else "wrong")
            except ValueError as error:
                outcomes.append("refused" if "disagree on the thread" in str(error) else str(error))
        turns[1 - index].set()
        turns[2].wait()

    for calls, first in ((1, [dist.get_rank()]), (20, [0, 1])):
        turns, outcomes = [threading.Event() for _ in range(3)], []
        threads = [threading.Thread(target=work, args=(i, turns, calls, outcomes), name=f"caller {i}") for i in (0, 1)]
        for thread in threads:
            thread.start()
        for index in first:
            turns[index].set()
        while len(outcomes) < 2 * calls:
            time.sleep(0.01)
        turns[2].set()
        for thread in threads:
            thread.join()
        assert set(outcomes) == {"refused"} if calls == 1 else set(outcomes) <= {"refused", "exact"}, outcomes

    with ThreadPoolExecutor(1) as server:  # one rank's calls may come from a thread of its own
        check_case(Case(), mesh) if dist.get_rank() else server.submit(check_case, Case(), mesh).result()


def check_the_switch():
    sharding = Sharding.contiguous(8, make_mesh(2))
    attend(sharding)
    for value, exchanges in (("0", 0), ("False ", 0), ("true", 2), ("1", 2), ("", 2)):
        counted = mock.patch.object(sockets.Link, "all_gather", autospec=True, side_effect=sockets.Link.all_gather)
        with mock.patch.dict(os.environ, CP_KERNELS_CHECK=value, CP_KERNELS_BLOCK="Native "), counted as all_gather:
            attend(sharding).sum().backward()
        assert all_gather.call_count == exchanges, value


def check_a_long_wait():
    sharding, said = Sharding.contiguous(8, make_mesh(2)), threading.Event()
    attend(sharding)
    if dist.get_rank():
        dist.barrier()
        attend(sharding)
        return
    handler = logging.Handler()
    handler.emit = lambda record: "compare their arguments" in record.getMessage() and said.set()
    logging.getLogger("cp_kernels").addHandler(handler)
    releaser = threading.Thread(target=lambda: (said.wait(), dist.barrier()))  # rank 1 comes only after the warning
    releaser.start()
    with mock.patch.object(waiting, "PATIENCE", 0):
        attend(sharding)
    releaser.join()


def check_no_channel():
    mesh = make_mesh(1, 2)
    broken = mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "missing"} if dist.get_rank() else {})
    with broken, pytest.warns(RuntimeWarning, match="no channel.*rank 1 could not listen") as caught:
        for layout in ("contiguous", "asked"):
            check_case(Case(layout=layout), mesh)
    assert len(caught) == 1

    model, ids = cp_kernels.parallelize(build(), mesh=mesh), tokens()
    with (
        model.model.layers[1].register_forward_pre_hook(Known(lambda *_: [None][dist.get_rank()])),
        pytest.raises(IndexError, match="list index out of range"),  # rank 1's own error, and rank 0's copy of it
    ):
        model(ids)
    torch.testing.assert_close(model(ids).logits, build()(ids).logits)


@pytest.mark.parametrize(
    "check",
    [
        check_order_of_calls,
        check_shardings,
        check_compiled_calls,
        check_two_threads,
        check_the_switch,
        check_a_long_wait,
        check_no_channel,
    ],
)
def test_on_two_ranks(check):
    run_ranks(2, check)


def rounds_of_a_check(world):
    sharding = Sharding.contiguous(world, make_mesh(world))
    attend(sharding)
    with mock.patch.object(sockets, "_receive", side_effect=sockets._receive) as receive:
        attend(sharding)
    return receive.call_count


@pytest.mark.parametrize(("world", "rounds"), [(2, 1), (5, 3), (8, 3)])
def test_the_check_takes_a_logarithm_of_rounds(world, rounds):
    assert run_ranks(world, rounds_of_a_check, world) == [rounds] * world


def failing_at(owner, name, call):
    real, counter = getattr(owner, name), itertools.count()

    def failing(*args):
        if next(counter) == call:
            raise torch.OutOfMemoryError
        return real(*args)

    return mock.patch.object(owner, name, failing)


def check_out_of_memory():
    rank, case = dist.get_rank(), Case(length=32, heads=8)
    for mesh, name in itertools.product(
        (make_mesh(4, 1), make_mesh(1, 4), make_mesh(2, 2)), ("run_forward", "run_backward")
    ):
        for call in (0, 1, rank % 2):  # at the same block on all ranks, and at different ones
            with (
                Choice(ulysses_groups=2).forced(),
                failing_at(cpu_flash.KERNEL, name, call),
                pytest.raises(torch.OutOfMemoryError),
            ):
                run_case(case, mesh)
            check_case(Case(length=12), mesh)

        failure = (torch.OutOfMemoryError, "") if rank == 1 else (RuntimeError, r"failed on ranks \[1\] only")
        with failing_at(cpu_flash.KERNEL, name, 0 if rank == 1 else -1), pytest.raises(failure[0]) as caught:
            run_case(case, mesh)
        assert rank == 1 or caught.match(failure[1])
        if rank == 1:  # its retry meets the others' next call
            with pytest.raises(RuntimeError, match="start that step again"):
                run_case(case, mesh)
        check_case(Case(length=12), mesh)

    mesh = make_mesh(4)
    with failing_at(ReceiveBuffers, "take", 1), pytest.raises(torch.OutOfMemoryError):
        run_case(case, mesh)
    check_case(Case(length=12), mesh)


def test_a_retry_works_after_running_out_of_memory():
    run_ranks(4, check_out_of_memory, timeout=120)


def check_meshes_of_the_hosts():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "cp"))
    for given in (mesh, mesh.get_group("cp"), dist.group.WORLD):
        for layout in ("balanced", "asked"):
            check_case(Case(layout=layout, causal=True), given)
    assert Sharding.contiguous(8, mesh).positions()[0] == 4 * (dist.get_rank() % 2)


def test_a_process_group_or_a_dim_named_cp_is_a_ring():
    run_ranks(4, check_meshes_of_the_hosts)
