"""The decoding kernel: in the interpreter against fp64, and compiled for each GPU."""

import pytest
import torch

from cp_kernels.blocks.contract import HIDDEN_BELOW
from tests.marks import extended
from tests.triton_support.compiler import NVIDIA_TARGETS, TARGETS, compile_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def decode(query, key, value, mask, softcap=None):
    from cp_kernels.triton_kernels.decode import launch_decode

    batch, queries, heads, _ = query.shape
    out = query.new_full((batch, queries, heads, value.shape[3]), torch.nan, dtype=torch.float32)
    lse = out[..., 0].clone()
    launch_decode(query, key, value, mask.expand(batch, heads, queries, -1), 0.3, softcap, HIDDEN_BELOW, out, lse)
    return out, lse


def cached(batch, keys, heads, dim, dtype, device=DEVICE):
    """As a cache has them: heads first, after rows that a window has left, and before free ones."""
    buffer = torch.full((batch, heads, keys + 8, dim), torch.nan, dtype=dtype, device=device)
    return buffer[:, :, 3 : keys + 3].normal_().transpose(1, 2)


@pytest.mark.parametrize(
    ("queries", "heads", "keys", "dims", "dtype", "additive", "softcap"),
    [
        (1, (8, 2), 600, (32, 32), torch.bfloat16, False, None),
        (3, (3, 1), 40, (24, 10), torch.float32, True, 2.0),
        *extended(
            (1, (2, 1), 4500, (16, 16), torch.float32, False, None),  # more parts than the merge takes at once
            (23, (6, 2), 300, (16, 16), torch.float16, True, None),  # two tiles of rows
            (1, (1, 1), 1, (192, 128), torch.bfloat16, False, None),
        ),
    ],
)
def test_it_is_exact(queries, heads, keys, dims, dtype, additive, softcap):
    torch.manual_seed(0)
    query = torch.randn(2, heads[0], queries, dims[0], device=DEVICE).to(dtype).transpose(1, 2)
    key, value = (cached(2, keys, heads[1], dim, dtype) for dim in dims)
    visible = torch.rand(2, heads[0] if additive else 1, queries, keys, device=DEVICE) < 0.8
    visible[0, ..., : keys // 2] = visible[1, :, 0] = False  # a whole part, and a whole row
    term = (torch.randn(visible.shape, device=DEVICE) * additive).masked_fill(~visible, -torch.inf)
    out, lse = decode(query, key, value, term.clamp(torch.finfo().min) if additive else visible, softcap)

    key, value = (x.double().repeat_interleave(heads[0] // heads[1], 2) for x in (key, value))
    scores = 0.3 * torch.einsum("bqhd,bkhd->bhqk", query.double(), key)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + term
    right = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3).nan_to_num(), value)
    torch.testing.assert_close(lse.double(), scores.logsumexp(3).mT, rtol=0, atol=1e-5)
    torch.testing.assert_close(out.double(), right, rtol=0, atol=max(torch.finfo(dtype).eps, 1e-5))


def llamas_steps():
    query = torch.empty(1, 1, 32, 128, dtype=torch.bfloat16, device="meta")
    for keys in (16384, 16385, 131071):
        key = cached(1, keys, 8, 128, query.dtype, "meta")
        decode(query, key, key, torch.empty(1, 1, 1, keys, dtype=torch.bool, device="meta"))


def widest_steps():
    for dtype in (torch.bfloat16, torch.float32):
        query, key = torch.empty(1, 16, 8, 256, dtype=dtype, device="meta"), cached(1, 999, 2, 256, dtype, "meta")
        decode(query, key, key, torch.empty(1, 1, 16, 999, dtype=dtype, device="meta"), softcap=30.0)


@pytest.mark.parametrize("target", extended(*NVIDIA_TARGETS))
def test_llama_fills_the_gpu_with_one_kernel_for_all_lengths(target):
    launches = compile_launches(target, llamas_steps)
    assert len({launch.hash for launch in launches}) == 2 and not any(launch.spilled_bytes for launch in launches)
    for launch in launches[::2]:
        assert 0.9 * 2 * 132 <= launch.grid[0] * launch.grid[1] <= 2 * 132
        assert 2 * launch.shared_bytes <= TARGETS[target][1]
        assert launch.count(r"LDGSTS\S*\.128") and launch.count(r"H\w*MMA")  # prefetched in vectors, on tensor cores


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "gfx942"])
def test_the_widest_heads_fit_the_least_shared_memory(target):
    assert all(launch.shared_bytes <= TARGETS[target][1] for launch in compile_launches(target, widest_steps))
