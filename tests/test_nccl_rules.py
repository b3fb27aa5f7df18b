"""The replay of NCCL's rules sees every kind of call, and fails on what gloo forgives."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from cp_kernels.parallel.transport import GroupTransport
from tests import traffic
from tests.nccl_rules import Batch, Collective, replay
from tests.ranks import run_ranks
from tests.traffic import recording

CPU = torch.device("cpu")


def ones(count=2):
    return torch.ones(count)


def pair():
    return [ones(), ones()]


def peer():
    return 1 - dist.get_rank()


def ours():
    return GroupTransport(dist.group.WORLD.group_name, CPU)


def a_batch():
    for work in dist.batch_isend_irecv([dist.P2POp(post, ones(), peer()) for post in (dist.isend, dist.irecv)]):
        work.wait()


def in_inference_mode():
    with torch.inference_mode():
        dist.all_reduce(ones())


def a_step_of_ddp():
    model = DistributedDataParallel(torch.nn.Linear(2, 2), init_sync=False)
    model(ones()).sum().backward()


# Each call, with the kind that it is recorded as.
def a_bucket_of_ddps():
    allreduce_hook(None, mock.Mock(buffer=ones)).wait()


CALLS = {
    "exchange": ("batch", lambda: ours().exchange([(peer(), ones())], [(peer(), ones())]).wait()),
    "all_to_all": ("all_to_all", lambda: ours().all_to_all(ones(), [1, 1], ones(), [1, 1]).wait()),
    "all_reduce": ("all_reduce", lambda: ours().all_reduce(ones())),
    "all_gather": ("all_gather", lambda: ours().all_gather(ones())),
    "reduce_scatter": ("reduce_scatter", lambda: ours().reduce_scatter(ones())),
    "dist.send": ("batch", lambda: (dist.send if dist.get_rank() else dist.recv)(ones(), peer())),
    "dist.batch_isend_irecv": ("batch", a_batch),
    "dist.all_reduce": ("all_reduce", lambda: dist.all_reduce(ones())),
    "dist.all_to_all_single": ("all_to_all", lambda: dist.all_to_all_single(ones(), ones())),
    "dist.all_gather": ("all_gather", lambda: dist.all_gather(pair(), ones())),
    "dist.all_gather_object": ("all_gather", lambda: dist.all_gather_object([None] * 2, "text")),
    "dist.broadcast": ("broadcast", lambda: dist.broadcast(ones(), 1)),
    "dist.broadcast_object_list": ("broadcast", lambda: dist.broadcast_object_list(["text"], 1)),
    "dist.reduce": ("reduce", lambda: dist.reduce(ones(), 1)),
    "dist.gather": ("gather", lambda: dist.gather(ones(), pair() if dist.get_rank() else None, 1)),
    "dist.scatter": ("scatter", lambda: dist.scatter(ones(), pair() if dist.get_rank() else None, 1)),
    "dist.barrier": ("barrier", dist.barrier),
    "inference mode": ("all_reduce", in_inference_mode),
    "functional": ("all_reduce", lambda: functional.all_reduce(ones(), "sum", dist.group.WORLD).tolist()),
    "DTensor": (
        "all_gather",
        lambda: DTensor.from_local(ones(), DeviceMesh.from_group(dist.group.WORLD, "cpu"), [Shard(0)]).full_tensor(),
    ),
    "dist.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook": ("all_reduce", a_bucket_of_ddps),
    "DDP": ("all_reduce", a_step_of_ddp),
}


def beside_another_group(call, other, swapped):
    """One rank posts on the other group before the call, and one after it, if `swapped`."""
    if swapped and dist.get_rank():
        call()
        dist.all_reduce(ones(), group=other)
    else:
        work = dist.all_reduce(ones(), group=other, async_op=True)
        call()
        work.wait()


def record_both_orders():
    other, queues = dist.new_group(), {}
    ours()  # whose first use is an all-reduce
    for name, (_, call) in CALLS.items():
        for swapped in (False, True):
            with recording() as queues[name, swapped]:
                beside_another_group(call, other, swapped)
    return queues


@pytest.fixture(scope="module")
def both_orders():
    return run_ranks(2, record_both_orders, nccl_rules=False)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_recorded_and_its_wrong_order_deadlocks(name, both_orders):
    right, wrong = ([queues[name, swapped] for queues in both_orders] for swapped in (False, True))
    for _, *entries in right:
        assert {getattr(entry, "kind", "batch") for entry in entries} == {CALLS[name][0]}
    replay(right)
    with pytest.raises(AssertionError, match="deadlock"):
        replay(wrong)


def communication_in(source):
    """The functions of torch.distributed, or of a module in it, that `source` names and that send or receive."""
    nodes, origins = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            origins |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    paths = (ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    names = (".".join([origins.get(first, first), *rest]) for first, *rest in paths)
    pattern = r"torch\.distributed(\.\w+)*\.\w*(send|recv|gather|scatter|reduce|broadcast|all_to_all|barrier)\w*"
    return {name.replace("torch.distributed", "dist") for name in names if re.fullmatch(pattern, name)}


def test_each_call_that_the_package_names_is_among_those():
    """That includes calls that only a GPU makes, which no replay on CPU ranks would meet."""
    named = set().union(*(communication_in(x.read_text()) for x in Path(cp_kernels.__file__).parent.rglob("*.py")))
    assert "dist.batch_isend_irecv" in named
    assert named - CALLS.keys() - {"dist.isend", "dist.irecv"} == set()  # those two are the parts of a batch


@pytest.mark.parametrize(
    "source",
    [
        "import torch.distributed as d; d.monitored_barrier()",
        "import torch; torch.distributed.monitored_barrier()",
        "from torch.distributed import monitored_barrier as wait; wait()",
    ],
)
def test_a_call_is_found_however_it_is_imported(source):
    assert communication_in(source) == {"dist.monitored_barrier"}


def swapped_groups():
    beside_another_group(dist.barrier, dist.new_group(), swapped=True)


def unbatched_messages():
    for work in [dist.isend(ones(), peer()), dist.irecv(ones(), peer())]:
        work.wait()


def a_tag():
    (dist.send if dist.get_rank() else dist.recv)(ones(), peer(), tag=1)


def another_dtype():
    dist.all_reduce(ones().int() if dist.get_rank() else ones())


def another_reduction():
    dist.all_reduce(ones(), dist.ReduceOp.MIN if dist.get_rank() else dist.ReduceOp.MAX)


def from_any_rank():
    dist.send(ones(), 0) if dist.get_rank() else dist.recv(ones())


def an_op_of_a_later_torch():
    mock.patch.dict(traffic.COLLECTIVES, clear=True).start()
    dist.broadcast(ones(), 0)


def past_the_dispatcher():
    dist.group.WORLD._get_backend(CPU).allreduce([ones()]).wait()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swapped_groups, "deadlock"),
        (unbatched_messages, "deadlock"),
        (a_tag, "has a tag"),
        (another_dtype, "arguments differ"),
        pytest.param(
            another_reduction,
            "arguments differ",
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="its ops do not show their reduction"),
        ),
        (from_any_rank, "does not know c10d::recv_any_source_"),
        (an_op_of_a_later_torch, "does not know c10d::broadcast_"),
        (past_the_dispatcher, "bypassed the recording"),
    ],
)
def test_any_test_on_ranks_fails_for(fault, message):
    with pytest.raises(AssertionError, match=message):
        run_ranks(2, fault)


def test_the_replay_catches_what_gloo_forgives():
    with pytest.raises(AssertionError, match="deadlock"):
        replay([[Batch([(1 - rank, 4)], []), Batch([], [(1 - rank, 4)])] for rank in range(2)])
    with pytest.raises(AssertionError, match="may cut this batch"):
        replay([[Batch([(1, 4)] * 33, [])], [Batch([], [(0, 4)] * 33)]])
    with pytest.raises(AssertionError, match="sizes differ"):
        replay([[Batch([(1, 4), (1, 8)], [])], [Batch([], [(0, 8), (0, 4)])]])
    with pytest.raises(AssertionError, match="deadlock"):
        first, second = Collective("all_reduce", (0, 1)), Collective("all_to_all", (0, 1))
        replay([[first, second], [second, first]])
    with pytest.raises(AssertionError, match="sizes differ"):
        replay([[Collective("all_to_all", (0, 1), [4, 8], [4, 4])]] * 2)
    with pytest.raises(AssertionError, match="deadlock"):
        replay([[Batch([(1, 4)], [], "one group")], [Batch([], [(0, 4)], "another")]])
    with pytest.raises(AssertionError, match="deadlock"):  # a rank leaves out the last call
        replay([[first], []])
