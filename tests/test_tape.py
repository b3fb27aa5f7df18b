"""What a tape repeats, and what it refuses to."""

import weakref
from unittest import mock

import pytest
import torch

from cp_kernels.tape import Taped, atomic

CONSTANT = torch.arange(4.0)


def counted(function):
    body = mock.Mock(side_effect=function)
    return Taped(body), body


def test_a_replay_takes_new_values_and_runs_only_the_atomic_python():
    scaled = mock.Mock(side_effect=lambda pair, factor: [x * factor for x in pair], __name__="scaled")

    def function(x, absent, y):
        out = x.new_zeros(2, *x.shape)
        out[0], second = atomic(scaled)((x, y), x.shape[0])
        out[1].copy_(second)
        return {2: (out.mT, [absent, 7])}[out.shape[0]]

    taped, body = counted(function)
    x = torch.randn(4)
    for arguments in ((x, None, x), (torch.randn(4), None, torch.randn(4))):  # at first, one tensor twice
        out, rest = taped(*arguments)
        assert torch.equal(out, 4 * torch.stack(arguments[::2], 1)) and rest == [None, 7]
    assert (body.call_count, scaled.call_count) == (1, 2)


def test_each_geometry_has_a_tape():
    taped, body = counted(lambda x: x.as_strided((2,), (x.stride(0),), x.storage_offset()).clone())
    for _ in range(2):
        whole = torch.randn(16)
        for x in (whole[:4], whole[4:8], whole[:8:2], whole[:5]):
            assert torch.equal(taped(x), x[:2])
    assert body.call_count == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x + CONSTANT,
        lambda x: torch.add(x, other=x),
        lambda x: x * atomic(lambda x: float(x[0]))(x),
    ],
)
def test_what_depends_on_more_than_the_geometry_is_never_replayed(function):
    taped, body = counted(function)
    for x in (torch.ones(4), -2 * torch.ones(4), torch.randn(4)):
        assert torch.equal(taped(x), function(x))
    assert body.call_count == 3


def test_a_tensor_is_freed_after_its_last_use():
    made, alive = [], []

    def function(x):
        total = atomic(lambda x: made.append(weakref.ref(x)) or x + 1)(x * 2)
        atomic(lambda: alive.append(made[-1]() is not None))()
        return total

    taped = Taped(function)
    assert [taped(torch.ones(1)).item() for _ in range(2)] == [3, 3] and alive == [False, False]
