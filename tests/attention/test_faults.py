"""Bad arguments, ranks that disagree, and ranks that are slow or die."""

import os
import re
import resource
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import cp_kernels
from cp_kernels import Mask, Sharding
from cp_kernels.blocks.aten import cpu_flash
from tests import cases
from tests.cases import Case, check_case, run_case
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording


def ones(*shape, **options):
    return torch.ones(shape, **options)


def call(**changes):
    arguments = {"query": ones(2, 4, 4, 8), "key": ones(2, 4, 2, 8), "value": ones(2, 4, 2, 8), **changes}
    return cp_kernels.attention(**arguments)


def nested(levels):
    mask = Mask.causal()
    for level in range(levels):
        mask = mask | Mask.window(level % 3, 1) if level % 2 else mask & Mask.window(5, level % 3)
    return mask


BAD_ARGUMENTS = [
    ({"query": [1.0]}, "query is a list; it must be a tensor"),
    ({"query": ones(4, 4, 8)}, "query is torch.float32 of shape (4, 4, 8); it must be (batch, tokens"),
    ({"query": ones(2, 4, 4, 8).double()}, "query is torch.float64; it must be float32, float16 or bfloat16"),
    ({"key": ones(2, 4, 2, 8).half()}, "key is torch.float16; it must have query's dtype, torch.float32"),
    ({"key": ones(2, 4, 2, 8, device="meta")}, "key is on meta; it must be on cpu"),
    ({"key": ones(2, 4, 2, 9)}, "it must have query's batch, 2, and head_dim, 8"),
    ({"key": ones(2, 4, 3, 8)}, "key has 3 heads; that must divide query's 4"),
    ({"value": ones(2, 5, 2, 8)}, "it must start with key's sizes, (2, 4, 2)"),
    ({"query": ones(2, 5, 4, 8)}, "query has 5 tokens, but sharding gives this rank 4 of 8"),
    ({"sharding": "balanced"}, "sharding is a str; it must be a cp_kernels.Sharding"),
    ({"kv_sharding": Sharding.contiguous(4, None)}, "kv_sharding was built on another mesh"),
    ({"mesh": (1, 2)}, "mesh is a tuple; it must be a DeviceMesh, a ProcessGroup"),
    ({"key_mask": ones(2, 8).bool()}, "it must be (batch, local keys) = (2, 4)"),
    ({"key_mask": ones(2, 4).cfloat()}, "key_mask is torch.complex64; it must be bool"),
    ({"key_mask": ones(2, 4, requires_grad=True)}, "key_mask requires a gradient"),
    ({"bias": ones(1, 1, 4, 4)}, "its last size must be all keys, 8"),
    ({"bias": ones(1, 3, 4, 8)}, "it must be (batch or 1, heads or 1, local queries, all keys)"),
    ({"bias": ones(1, 1, 4, 8).double()}, "bias is torch.float64; it must be bool"),
    ({"bias": ones(1, 1, 4, 8, requires_grad=True)}, "bias requires a gradient, which is not computed"),
    ({"sinks": ones(2)}, "of shape (heads,) = (4,)"),
    ({"window": (-2, 0)}, "window is (-2, 0); it must be (left, right)"),
    ({"window": 3}, "window is 3"),
    ({"cu_seqlens": [0, 4]}, "cu_seqlens runs from 0 to 4; it must run from 0 to the whole sequence's length, 8"),
    ({"cu_seqlens": [0, 5, 3, 8]}, "cu_seqlens has 3 after 5"),
    ({"cu_seqlens": [0, 2.5, 8]}, "it must be a list or a 1-D tensor of integers"),
    ({"cu_seqlens": ones(2, 2).long()}, "it must be a list or a 1-D tensor of integers"),
    ({"scale": 0.0}, "scale is 0.0; it must be a positive"),
    ({"softcap": float("nan")}, "softcap is nan"),
    ({"softcap": 1e39}, "softcap is 1e+39; it must be a positive Python number from 1e-18 to 1e+18"),
    ({"softcap": 1e-46}, "softcap is 1e-46"),
    ({"scale": 1e39}, "scale is 1e+39"),
    ({"mask": nested(500)}, "mask alternates between | and & more than 128 levels deep"),
    ({"block": "fast"}, "block is 'fast'; it must be one of auto, cudnn, flash, native, triton"),
    ({"ops": "fast"}, "ops is 'fast'; it must be one of auto, triton, cuda, cpp, torch"),
    ({"schedule": "all"}, "schedule is 'all'; it must be one of auto, ring, staged"),
    ({"block": "cudnn"}, "it needs a CUDA device"),
    ({"ops": "cuda"}, "ops='cuda' cannot run on cpu"),
]


def check_refusals():
    sharding = Sharding.contiguous(8, make_mesh(2))
    with recording() as traffic:
        for changes, message in BAD_ARGUMENTS:
            with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
                call(**{"sharding": sharding, "kv_sharding": sharding, **changes})
        for variable in ("CP_KERNELS_BLOCK", "CP_KERNELS_OPS", "CP_KERNELS_SCHEDULE", "CP_KERNELS_CHECK"):
            with (
                mock.patch.dict(os.environ, {variable: "yes"}),
                pytest.raises(ValueError, match=f"{variable} is 'yes'"),
            ):
                call(sharding=sharding)
    assert traffic == []

    for mesh in (None, make_mesh(2), make_mesh(1, 2)):
        query = ones(2, 4, 4, 8, requires_grad=True)
        (gradient,) = torch.autograd.grad(call(query=query, mesh=mesh).sum(), query, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad((query + gradient).sum(), query)  # which would succeed, were the gradient a constant

    mesh = make_mesh(2)
    with (
        mock.patch.object(dist, "is_initialized", return_value=False),
        pytest.raises(RuntimeError, match="init_process"),
    ):
        call(mesh=mesh)

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)  # so that a call that is not refused fails at once
    half = ones(1, 1, 1, 8).expand(1, 2**30, 1, 8)
    with pytest.raises(ValueError, match="the sum of the ranks' tokens is 2147483648"):
        cp_kernels.attention(half, half, half, mesh=mesh)


def test_the_limits_themselves_are_exact():
    x, mask = torch.randn(1, 12, 2, 8), nested(128)
    torch.testing.assert_close(
        cp_kernels.attention(x, x, x, mask=mask), cp_kernels.attention(x, x, x, bias=mask.dense(12, 12))
    )
    assert repr(mask).count("Mask") == 129
    for options in ({"softcap": 1e18}, {"softcap": 1e-18}, {"scale": 1e-18, "softcap": 1e18}):
        check_case(Case(**options))


def test_bad_arguments_are_refused_before_anything_is_sent():
    run_ranks(2, check_refusals)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: call(query=x),
        lambda x: call(value=x[:, :, :2]),
        lambda x: call(sinks=x[0, 0, :, 0]),
        lambda x: call(bias=x[..., :4]),
        Sharding.contiguous(4, None).split,
        Sharding.contiguous(4, None).gather,
        lambda x: cp_kernels.merge(x, ones(2, 4, 4), ones(2, 4, 4, 8), ones(2, 4, 4))[0],
    ],
    ids=["query", "value", "sinks", "bias", "split", "gather", "merge"],
)
def test_a_tangent_is_refused_rather_than_dropped(function):
    x = ones(2, 4, 4, 8)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(function, (x,), (x,))
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            function(forward_ad.make_dual(x, x))
        assert function(x).isfinite().all()  # a call that no tangent reaches is fine


@pytest.mark.parametrize("function", [lambda x: call(query=x), Sharding.contiguous(4, None).gather])
def test_so_is_a_tangent_of_the_upstream_gradient(function):
    x = ones(2, 4, 4, 8, requires_grad=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        function(x).backward(forward_ad.make_dual(ones(2, 4, 4, 8), ones(2, 4, 4, 8)))


DISAGREEMENTS = [
    (
        {name: ones(3, 4, 2, 8) for name in ("query", "key", "value")},
        r"batch \(2 on ranks \[0, 2\], 3 on ranks \[1\]\)",
    ),
    ({"query": ones(2, 4, 6, 8)}, r"disagree on heads \(4 on ranks \[0, 2\], 6 on ranks \[1\]\)"),
    ({name: ones(2, 4, 2, 8).half() for name in ("query", "key", "value")}, "dtype .*float16 on ranks .1."),
    ({"key_mask": ones(2, 4).bool()}, "key_mask"),
    ({"causal": True}, "causal"),
    ({"cu_seqlens": [0, 12]}, "cu_seqlens"),
    ({"scale": 0.5}, "scale"),
    ({"schedule": "staged"}, "schedule"),
    ({"return_lse": True}, "return_lse"),
    ({"query": ones(2, 4, 4, 8, requires_grad=True)}, r"gradients are needed \(False on ranks \[0, 2\], True"),
    ({"key": ones(2, 4, 3, 8)}, "key has 3 heads"),
    ({"bias": ones(1, 1, 4, 5)}, "bias"),
    ({"block": "cudnn"}, "it needs a CUDA device"),
]


def check_disagreements(with_a_sharding):
    mesh, odd_one = make_mesh(3), dist.get_rank() == 1
    common, faults = {"mesh": mesh}, DISAGREEMENTS
    if with_a_sharding:
        common["sharding"] = Sharding.contiguous(12, mesh)
        faults = [
            *faults,
            ({"sharding": Sharding.balanced(12, mesh)}, "disagree on sharding"),
            ({"sharding": None}, "disagree on sharding"),
            ({"query": ones(2, 5, 4, 8)}, "query has 5 tokens"),
        ]
    for changes, message in faults:
        with pytest.raises(ValueError, match=message):
            call(**{**common, **(changes if odd_one else {})})
        check_case(Case(length=5), mesh)  # the group is still usable


@pytest.mark.parametrize("with_a_sharding", [False, True])
def test_a_difference_between_ranks_is_raised_on_all(with_a_sharding):
    run_ranks(3, check_disagreements, with_a_sharding, timeout=60)


def test_input_as_people_pass_it():
    x, seen = torch.randn(2, 5, 2, 8), torch.tensor([[1, 0, 1, 1, 0], [1, 1, 0, 1, 1]])
    hidden = torch.zeros(1, 1, 5, 5).masked_fill(seen[0] == 0, -torch.inf)
    for given, clean in [
        *(({"key_mask": mask}, {"key_mask": seen.bool()}) for mask in (seen, seen.byte(), seen[:, None, None])),
        *(({"bias": bias}, {"bias": hidden}) for bias in (hidden == 0, hidden[0, 0], hidden[:, :, :1])),
        ({"window": (-1, -1), "softcap": 0.0}, {}),
        ({"window": (np.int64(3), -1), "scale": np.float32(0.5)}, {"window": (3, None), "scale": 0.5}),
        ({"sharding": Sharding.contiguous(np.int64(5), None)}, {}),
    ]:
        assert torch.equal(cp_kernels.attention(x, x, x, **given), cp_kernels.attention(x, x, x, **clean)), given
    huge = ones(1, 1, 1, 8).expand(1, 2**31, 1, 8)
    for refused, message in [
        (lambda: cp_kernels.attention(huge, huge, huge), "below 2^31"),
        (lambda: Sharding.balanced(2**31, None), "fewer than 2^31"),
        (lambda: Sharding.cat(*[Sharding.contiguous(2**30, None)] * 3), "in Sharding.cat is 3221225472"),
        (lambda: Sharding.contiguous(5, None).split(None), "split got a NoneType"),
        (lambda: cp_kernels.attention(x, x, x, cu_seqlens=[0, 3]), "append 5"),
        (lambda: cp_kernels.attention(x, x, x, cu_seqlens=[0, 5, 10]), "batch of 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            refused()


def interrupted_by(action):
    """Make rank 1 do something before each of its blocks."""
    run_forward, run_backward = cpu_flash.KERNEL.run_forward, cpu_flash.KERNEL.run_backward

    def after_action(function):
        return lambda *args: (dist.get_rank() == 1 and action(), function(*args))[1]

    return mock.patch.multiple(
        cpu_flash.KERNEL, run_forward=after_action(run_forward), run_backward=after_action(run_backward)
    )


def check_slow_rank():
    case, mesh = cases.EVERYTHING.but(softcap=None), make_mesh(3)
    expected = run_case(case, mesh)
    with interrupted_by(lambda: time.sleep(0.03)):
        torch.testing.assert_close(run_case(case, mesh), expected, rtol=0, atol=0)


def test_a_slow_rank_changes_nothing():
    run_ranks(3, check_slow_rank)


def check_killed_rank():
    sharding, query = Sharding.contiguous(12, make_mesh(3)), ones(2, 4, 4, 8, requires_grad=True)
    with interrupted_by(lambda: os._exit(0)), pytest.raises(RuntimeError):
        call(query=query, sharding=sharding).sum().backward()
    os._exit(0)  # there is no rank 1 to leave with


def test_a_killed_rank_is_an_error_on_the_others():
    assert run_ranks(3, check_killed_rank, timeout=60, nccl_rules=False) == [None] * 3
