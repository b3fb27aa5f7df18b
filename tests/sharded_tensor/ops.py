"""Ops to draw chains from. Each takes a tensor, another of the chain, and a source of its own choices."""

import torch
import torch.nn.functional as F


def _dim(x, choose):
    return choose.randrange(-x.ndim, x.ndim)


def _noise(choose, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(choose.randrange(1000)))


def _broadcasting(x, choose):
    shape = [choose.choice([size, size, 1]) for size in x.shape]
    return _noise(choose, *shape[choose.choice([0, 0, 1]) :])


def _slice(size, choose):
    bounds = [choose.choice([None, choose.randint(-size - 1, size + 1)]) for _ in range(2)]
    return slice(*bounds, choose.choice([None, None, None, 2]))


def _key(x, choose):
    def part(size):
        return choose.choice([slice(None), slice(None), _slice(size, choose), choose.randrange(-size, size)])

    parts = [part(size) for size in x.shape]
    cut = choose.randint(0, x.ndim)
    parts = choose.choice([parts[:cut], [..., *parts[cut:]]])
    if choose.random() < 0.3:
        parts.insert(choose.randint(0, len(parts)), None)
    return tuple(parts)


def _vector_key(x, choose):
    dim = choose.randrange(x.ndim)
    size = x.shape[dim]
    positions = torch.tensor([choose.randrange(-size, size) for _ in range(choose.randint(1, 6))])
    before = [choose.choice([slice(None), 0]) for _ in range(dim)]
    return (*before, choose.choice([positions, _noise(choose, size) > 0]))


def _shape(x, choose):
    """Any shape with as many elements, mostly close to the present one."""
    shape, dim = list(x.shape), choose.randrange(x.ndim)
    if choose.random() < 0.6:
        shape[dim : dim + 2] = [x.shape[dim : dim + 2].numel()]
    factor = choose.choice([n for n in range(1, shape[dim] + 1) if shape[dim] % n == 0])
    shape[dim : dim + 1] = choose.choice([[factor, -1], [-1]])
    return shape


def _part(parts, choose):
    return parts[choose.randrange(len(parts))]


def _attention(x, y, choose):
    query = x if x.ndim == 4 else x.unsqueeze(1)
    key = choose.choice([query, query[:, :, 1:], _noise(choose, *query.shape[:2], 5, query.shape[3])])
    rows, columns = query.shape[2], key.shape[2]
    masks = [_noise(choose, query.shape[0], 1, 1, columns), _noise(choose, rows, columns)]
    mask = choose.choice([None, None, *masks, masks[1] > -0.5, masks[0].expand(-1, -1, rows, -1)])
    return F.scaled_dot_product_attention(query, key, key.cos(), mask, is_causal=mask is None and choose.random() < 0.5)


def _assign(x, key, choose, y):
    x[key] = choose.choice([0.5, _broadcasting(x[key], choose), y.mean(), x[key].detach().cos()])
    return x


def _increase(x, y, choose):
    x[_key(x, choose)] += 1
    return x


READS = {
    "with a whole operand": lambda x, y, c: _broadcasting(x, c) * x - _broadcasting(x, c),
    "with another": lambda x, y, c: x + y,
    "with itself, turned": lambda x, y, c: x * x.flip(_dim(x, c)),
    "where": lambda x, y, c: torch.where(_broadcasting(x, c) > 0, x, 1 - x),
    "activation": lambda x, y, c: c.choice([F.silu, F.gelu, torch.tanh])(x),
    "cast": lambda x, y, c: x.double().type_as(y),
    "clone": lambda x, y, c: x.clone(),
    "contiguous": lambda x, y, c: x.contiguous(),
    "length": lambda x, y, c: x * (torch.arange(x.size(-1)) + len(x)) / x.numel(),
    "branch": lambda x, y, c: x + 1 if x.sum() > 0.123 else x - float(y.detach().max()),
    "sum": lambda x, y, c: c.choice([torch.sum, torch.mean])(x, _dim(x, c), keepdim=c.random() < 0.5),
    "numpy's names": lambda x, y, c: x.mean(axis=_dim(x, c), keepdims=True),
    "centre": lambda x, y, c: x - x.mean(),
    "mix": lambda x, y, c: c.choice([torch.softmax, torch.cumsum, torch.logsumexp])(x, dim=_dim(x, c)),
    "largest": lambda x, y, c: (x + _noise(c, *x.shape)).max(_dim(x, c)).values,
    "roll": lambda x, y, c: x.roll(1, _dim(x, c)),
    "linear": lambda x, y, c: F.linear(x, _noise(c, 4, x.shape[-1]) / 2, _noise(c, 4)),
    "norm": lambda x, y, c: F.layer_norm(x, x.shape[-c.randint(1, 2) :], eps=0.1),
    "pad": lambda x, y, c: F.pad(x, [c.randint(0, 1) for _ in range(2 * c.randint(1, x.ndim))]),
    "convolution": lambda x, y, c: F.conv1d(x, _noise(c, 2, x.shape[-2], 3) / 4, padding=1),
    "strided convolution": lambda x, y, c: F.conv2d(x, _noise(c, 2, x.shape[-3], 3, 2) / 4, None, c.randint(1, 2), 1),
    "transposed convolution": lambda x, y, c: F.conv_transpose1d(x, _noise(c, x.shape[-2], 2, 3) / 4, None, 2, 1),
    "pool": lambda x, y, c: F.avg_pool1d(x, 2),
    "upsample": lambda x, y, c: F.interpolate(x, [size * 2 - c.randint(0, 1) for size in x.shape[2:]]),
    "mirror": lambda x, y, c: F.pad(x, [c.randint(0, 1), 1], c.choice(["reflect", "replicate"])),
    "group norm": lambda x, y, c: F.group_norm(x, 1, eps=0.1),
    "reshape": lambda x, y, c: x.reshape(_shape(x, c)),
    "view": lambda x, y, c: x.view(_shape(x, c)),
    "flatten": lambda x, y, c: x.flatten(_dim(x, c)),
    "squeeze": lambda x, y, c: c.choice([x.squeeze, x.unsqueeze])(_dim(x, c)),
    "transpose": lambda x, y, c: c.choice([x.transpose, x.movedim])(_dim(x, c), _dim(x, c)),
    "expand": lambda x, y, c: x.expand(2, *[3 if size == 1 else -1 for size in x.shape]) + 1,
    "repeat": lambda x, y, c: x.repeat([c.choice([1, 1, 2]) for _ in x.shape]),
    "interleave": lambda x, y, c: x.repeat_interleave(2, dim=_dim(x, c)),
    "index": lambda x, y, c: x[_key(x, c)],
    "pick": lambda x, y, c: x[_vector_key(x, c)],
    "gather": lambda x, y, c: x.gather(_dim(x, c), (_noise(c, *x.shape) > 0).long()),
    "narrow": lambda x, y, c: x.narrow(_dim(x, c), 1, 1),
    "chunk": lambda x, y, c: _part(c.choice([x.chunk, x.split, x.tensor_split])(2, _dim(x, c)), c),
    "unbind": lambda x, y, c: _part(x.unbind(_dim(x, c)), c),
    "cat": lambda x, y, c: torch.cat([c.choice([y, _noise(c, *x.shape)]), x], _dim(x, c)),
    "stack": lambda x, y, c: torch.stack([x, c.choice([y, _noise(c, *x.shape)])], _dim(x, c)),
    "matmul": lambda x, y, c: c.choice([x, _noise(c, *x.shape)]).mT @ x / 8,
    "scores": lambda x, y, c: x @ c.choice([x, _noise(c, *x.shape)]).mT / 8,
    "biased scores": lambda x, y, c: torch.baddbmm(_noise(c, x.shape[1], 1), x, x.mT, alpha=0.1),
    "outer": lambda x, y, c: torch.outer(x[(0,) * (x.ndim - 1)], _noise(c, 3)),
    "einsum": lambda x, y, c: torch.einsum("abc,abd->" + c.choice(["acd", "bd", "abcd"]), x, x.sin()) / 4,
    "complex": lambda x, y, c: torch.view_as_real(torch.complex(x, x.cos()).mul(1j).roll(1, _dim(x, c))),
    "attention": _attention,
}
WRITES = {
    "scale": lambda x, y, c: x.mul_(_broadcasting(x, c)),
    "scale a view": lambda x, y, c: x[_key(x, c)].mul_(2),
    "assign": lambda x, y, c: _assign(x, _key(x, c), c, y),
    "assign picked": lambda x, y, c: _assign(x, _vector_key(x, c), c, y),
    "increase": _increase,
    "write with no rule": lambda x, y, c: x.cumsum_(_dim(x, c)),
    "write by a flag": lambda x, y, c: F.hardtanh(x, -0.777, 0.777, inplace=True),
    "write to out": lambda x, y, c: torch.add(x.detach(), 1, out=x.detach()),
    "write to a whole": lambda x, y, c: _noise(c, *x.shape).add_(x),
}
OPS = READS | WRITES
