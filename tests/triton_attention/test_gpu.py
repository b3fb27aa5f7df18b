"""What only a GPU can show: its own configurations, races, and tensors too large to interpret."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cp_kernels.blocks.contract import Dropout, Keys
from cp_kernels.blocks.triton.kernel import VARIANTS
from tests.triton_attention.problems import Problem, band, documents, schedule_of

pytestmark = pytest.mark.gpu

RING = schedule_of(
    2500,
    (2000, documents(0, 5, 11, 700, 701, 2000)),
    (1500, [band(300, 1700, 3, 640), band(1000, 2200, 640, 1500, -900, -200)]),
)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "mask": torch.bool, "sinks": True},
        {"dtype": torch.bfloat16, "mask": torch.float32, "softcap": 5.0},
        {"dtype": torch.bfloat16, "bias": torch.bfloat16},
        {"dtype": torch.bfloat16, "mask": torch.bool, "dropout": Dropout(0.1, 2**62 + 12345)},
        {"dtype": torch.float32},
    ],
    ids=str,
)
def test_exact_and_the_same_bits_every_time(options, dim):
    problem = Problem.random(RING, batch=2, heads=8, kv_heads=2, dim=dim, **options)
    first = problem.check()
    for _ in range(5):
        torch.testing.assert_close(problem.solve(), first, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"mask": torch.bool, "dropout": Dropout(0.1, 3)}], ids=str)
@pytest.mark.parametrize("kernel", VARIANTS[1:], ids=lambda kernel: kernel.name)
def test_each_variant_too(kernel, options, dim):
    problem = Problem.random(RING, torch.bfloat16, heads=4, kv_heads=1, dim=dim, **options)
    first = problem.check(variant=kernel.variant)
    for _ in range(5):
        torch.testing.assert_close(problem.solve(variant=kernel.variant), first, rtol=0, atol=0)


def test_outputs_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of free GPU memory")
    tail, heads = 192, 16
    length = 2**31 // (heads * 128) + 256 + tail

    def steps(start, stop):  # two, so that the accumulators are as large
        middle = start + tail // 2
        return (stop, [band(start, stop, start, middle)]), (tail, [band(start, stop, 0, tail)])

    small = Problem.random(schedule_of(tail, *steps(0, tail)), torch.bfloat16, heads=heads, dim=128, scale=0.02)
    small.dout, small.keys[0] = small.query, Keys(small.query, small.query)  # so that one large input serves for all
    expected = small.check()
    large = torch.nn.functional.pad(small.query, (0, 0, 0, 0, length - tail, 0))
    schedule = schedule_of(length, *steps(length - tail, length))
    results = Problem(schedule, large, [Keys(large, large), small.keys[1]], large, small.scoring).solve()
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(results[name][:, length - tail :], expected[name]), name
        assert not results[name][:, : length - tail].any(), name


@pytest.mark.parametrize("dropout", [None, Dropout(0.1, 3)])
def test_a_new_schedule_never_waits_for_the_device(dropout):
    options = {"dim": 64, "mask": torch.bool, "dropout": dropout}
    Problem.random(RING, torch.bfloat16, **options).solve()  # loading a kernel may wait
    problem = Problem.random(schedule_of(300, (300, documents(0, 77, 300))), torch.bfloat16, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = problem.solve()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, problem.check(), rtol=0, atol=0)


def test_as_the_first_work_of_a_thread():
    """Autograd's thread may have no CUDA context yet, and encoding a descriptor needs one."""
    problem = Problem.random(RING, torch.bfloat16, dim=64)
    expected = problem.solve()
    with ThreadPoolExecutor(1) as thread:
        torch.testing.assert_close(thread.submit(problem.solve).result(), expected, rtol=0, atol=0)
