"""What only a GPU shows: streams, syncs, graphs, launch errors, and tensors beyond 32-bit offsets."""

import pytest
import torch

from cp_kernels.ops import select_ops
from tests.ops.tensors import assert_same
from tests.ops.test_copies import packed_by_definition, records

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton", "cuda"])
def ops(request):
    return select_ops(request.param, torch.device("cuda", 0))


class Workload:
    """One launch of each kernel, with a packing whose copy jobs have not been uploaded yet."""

    def __init__(self, device="cuda"):
        self.block, self.lse = torch.randn(2, 40, 3, 64, device=device), torch.zeros(2, 40, 3, device=device)
        self.merged, self.total, self.new_lse = map(torch.empty_like, (self.block, self.block, self.lse))
        self.packing = records([self.block], [(0, 1, 3)])
        self.buffer = torch.empty(self.packing.size, dtype=torch.uint8, device=device)

    def run(self, ops):
        ops.merge([self.block] * 2, [self.lse] * 2, self.merged, self.new_lse)
        ops.accumulate((self.merged, self.block), self.total)
        ops.pack([self.total], self.packing, self.buffer)

    def check(self):
        assert_same(self.buffer.cpu(), packed_by_definition([2 * self.block], self.packing))


def test_auto_is_triton():
    assert select_ops("auto", torch.device("cuda", 0)).name == "triton"


def test_kernels_run_on_the_current_stream_and_never_wait_for_it(ops):
    Workload().run(ops)  # compiling and loading a kernel may wait
    work, stream = Workload(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        Workload().run(ops)  # and so may the stream's first allocation
        work.block.neg_()
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        work.block.neg_()  # a kernel on any other stream would read the old values
        work.run(ops)
    assert not stream.query()
    stream.synchronize()
    work.check()


def test_copy_jobs_that_one_stream_is_still_uploading_are_not_used_by_another(ops):
    Workload().run(ops)
    slow, fast = Workload(), Workload()
    fast.packing = slow.packing
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        slow.run(ops)
    with torch.cuda.stream(torch.cuda.Stream()):
        fast.run(ops)
    torch.cuda.synchronize()
    slow.check()
    fast.check()


def test_a_cuda_graph_replays_them(ops):
    work, graph = Workload(), torch.cuda.CUDAGraph()
    work.run(ops)
    with torch.cuda.graph(graph):
        work.run(ops)
    work.block.normal_()
    graph.replay()
    work.check()


def test_kernels_run_on_the_tensors_device(ops):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    work = Workload("cuda:1")
    work.run(ops)
    work.check()
    assert torch.cuda.current_device() == 0


def test_a_launch_that_fails_raises():
    huge = torch.zeros((), device="cuda").expand(2**15, 2**15, 2**10, 1)
    with pytest.raises(RuntimeError, match="failed to launch"):
        select_ops("cuda", huge.device).accumulate((huge, huge), huge)


def test_more_than_2_to_the_32_bytes(ops):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    out = torch.empty(1, 2**20 + 3, 16, 128, dtype=torch.bfloat16, device="cuda").normal_()
    tail, lse = out[:, -8:].clone(), torch.zeros(out.shape[:3], device="cuda")
    ops.accumulate((out, out), out)
    ops.merge((out, out.new_zeros(()).expand(out.shape)), (lse, lse), out, torch.empty_like(lse))
    assert_same(out[:, -8:], tail)
    odd_bytes = out.view(torch.uint8)[..., 1:]
    (dense,) = ops.dense(odd_bytes)
    assert torch.equal(dense, odd_bytes)
