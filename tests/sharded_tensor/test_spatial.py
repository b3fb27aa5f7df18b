"""Convolutions, resampling, padding and norms on an image whose rows are split."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from bench.meter import Meter
from cp_kernels.parallel.mesh import Grid
from cp_kernels.sharded_tensor import Domain, ShardedTensor, split, whole
from tests.ranks import make_mesh, run_ranks

WEIGHT = torch.randn(4, 4, 7, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SCALE, SHIFT = WEIGHT[0, :2, 0, :4]


def _kernel(rows, columns=3):
    return WEIGHT[..., :rows, :columns]


def _patches(x):
    x = x[:, :, : x.shape[2] // 2 * 2]
    return x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(1, 2)


OPS = {
    "3 x 3": lambda x: F.conv2d(x, _kernel(3), SHIFT, padding=1),
    "a halo of several ranks": lambda x: F.conv2d(x, _kernel(7), padding=(6, 1), dilation=(2, 1)),
    "strided": lambda x: F.conv2d(x, _kernel(3), SHIFT, 2, 1),
    "strided past its kernel": lambda x: F.conv2d(x, _kernel(1), stride=2),
    "an even kernel": lambda x: F.conv2d(x, _kernel(2), padding="valid"),
    "same": lambda x: F.conv2d(x, _kernel(5)[:, :2], padding="same", groups=2),
    "video": lambda x: F.conv3d(x.unflatten(1, (1, 4)), _kernel(3)[None, :1, :2], padding=1),
    "transposed": lambda x: F.conv_transpose2d(x, _kernel(4), SHIFT, 2, 1),
    "transposed, with gaps": lambda x: F.conv_transpose2d(x, _kernel(2), SHIFT, 3, 0, 2),
    "transposed and dilated": lambda x: F.conv_transpose2d(x, _kernel(3), None, 2, 3, 1, 1, 2),
    "pool": lambda x: F.avg_pool2d(x, 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=(4, 1.5), mode="nearest-exact"),
    "nearest, to an odd size": lambda x: F.interpolate(x, size=(2 * x.shape[2] - 1, 4)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, size=(4 * x.shape[2], 9), mode="bicubic"),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "unshuffle": lambda x: F.pixel_unshuffle(F.pad(x, (0, 0, 0, x.shape[2] % 2)), 2),
    "patches": _patches,
    "constant": lambda x: F.pad(x, (1, 0, 2, 3), value=0.5),
    "replicate": lambda x: F.pad(x, (1, 1, 3, 1), "replicate"),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "shifted operands": lambda x: F.pad(x, (0, 0, 2, 0)) * F.pad(x, (0, 0, 0, 2)),
    "group norm": lambda x: F.group_norm(x + 100, 2, SCALE, SHIFT),
    "bare group norm": lambda x: F.group_norm(x, 4),
    "batch norm": lambda x: F.batch_norm(x, SHIFT, SCALE.square(), SCALE, SHIFT),
}
GATHERED = {
    "circular": lambda x: F.pad(x, (0, 0, 1, 1), "circular"),
    "aligned corners": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "a fractional scale": lambda x: F.interpolate(x, scale_factor=1.5),
    "a padded pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
}


def _exact(op, x, domain):
    got, expected = whole(op(split(x, 2, domain))), op(x)
    weights = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(got, x, weights)
    dist.all_reduce(gradient := gradient.contiguous())
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradient / domain.grid.world, *torch.autograd.grad(expected, x, weights))


def _rules(domain, gathers):
    for rows in (2, 5, 13):  # fewer than the ranks, about one each, and uneven shares
        x = torch.randn(2, 4, rows, 6, dtype=torch.float64, requires_grad=True)
        for name, op in (OPS | GATHERED).items():
            gathers.clear()
            try:
                _exact(op, x, domain)
                assert rows < 13 or bool(gathers) == (name in GATHERED)
            except AssertionError as error:
                raise AssertionError(f"{name}, on {rows} rows") from error


def _only_the_halo_is_sent(domain):
    x = split(torch.randn(1, 4, 64, 6).double().contiguous(memory_format=torch.channels_last), 2, domain)
    with Meter() as meter:
        y = F.conv2d(x, _kernel(3), padding=1)
    assert type(y) is ShardedTensor and y.local.is_contiguous(memory_format=torch.channels_last)
    assert 0 < meter.sent_bytes <= 2 * x.local[:, :, 0].nbytes


def _group_norm_in_16_bits(domain):
    """Its error is one rounding, like the stock op's."""
    for dtype in (torch.bfloat16, torch.float16):
        x, scale, shift = (each.to(dtype) for each in (300 * torch.randn(2, 4, 13, 6) + 2000, SCALE, SHIFT))
        right = F.group_norm(x.double(), 2, scale.double(), shift.double())
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                got = whole(F.group_norm(split(x, 2, domain), 2, scale, shift))
            assert got.dtype == dtype
            torch.testing.assert_close(got.double(), right, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


def _all_cases(ring, ulysses):
    gathers = []
    domain = Domain(Grid.of(make_mesh(ring, ulysses)), on_gather=gathers.append, has_images=True)
    _rules(domain, gathers)
    _only_the_halo_is_sent(domain)
    _group_norm_in_16_bits(domain)


def test_spatial_ops_are_exact_and_gather_nothing():
    run_ranks(4, _all_cases, 2, 2)  # ranks 1 and 2 are neighbours, and share no group
