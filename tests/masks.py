"""Masks described as nested tuples, with matrices that owe nothing to the planner."""

import operator

import torch
from hypothesis import strategies as st

from cp_kernels import Mask
from cp_kernels.diagnostics.reference import visible_pairs

_OPERATORS = {"|": operator.or_, "&": operator.and_}
CAUSAL = ("window", None, 0)


def build(description):
    kind, *arguments = description
    return _OPERATORS[kind](*map(build, arguments)) if kind in _OPERATORS else getattr(Mask, kind)(*arguments)


def matrix(description, queries, keys):
    kind, *arguments = description
    if kind in _OPERATORS:
        return _OPERATORS[kind](*(matrix(each, queries, keys) for each in arguments))
    if kind == "window":
        return visible_pairs(queries, keys, window=arguments)
    if kind == "documents":
        return visible_pairs(queries, keys, cu_seqlens=arguments[0])
    if kind == "blocks":
        blocks, (q_size, k_size) = arguments
        return torch.as_tensor(blocks)[torch.arange(queries) // q_size][:, torch.arange(keys) // k_size]
    visible = torch.zeros(queries, keys, dtype=torch.bool)
    for q_start, q_stop, k_start, k_stop in arguments[0]:
        visible[q_start:q_stop, k_start:k_stop] = True
    return visible


def has_left_edge(description):
    kind, *arguments = description
    return any(map(has_left_edge, arguments)) if kind in _OPERATORS else kind == "window" and arguments[0] is not None


def random_squares(length, side, count):
    corners = torch.randint(length - side, (count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    return "rectangles", tuple((top, top + side, left, left + side) for top, left in corners)


def random_blocks(queries, keys, size, density=0.4, seed=0):
    shape = -(-queries // size[0]), -(-keys // size[1])
    visible = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < density
    return "blocks", tuple(map(tuple, visible.tolist())), size


# The operators of a description, with None for each leaf. Hypothesis takes long to set up a recursive strategy.
_TREES = st.recursive(st.none(), lambda inner: st.tuples(st.sampled_from("||&"), inner, inner), max_leaves=5)
_SIDES, _SIZES, _DENSITIES = st.none() | st.integers(0, 20), st.integers(2, 12), st.sampled_from([0.2, 0.5, 0.8])


@st.composite
def descriptions(draw, queries, keys):
    kinds = ["rectangles", "causal", "window", *["blocks"] * bool(queries and keys), *["documents"] * (queries == keys)]

    def positions(length, count):
        return sorted(draw(st.integers(0, length)) for _ in range(count))

    def describe(tree):
        if tree is not None:
            return tree[0], describe(tree[1]), describe(tree[2])
        kind = kinds[draw(st.integers(0, len(kinds) - 1))]
        if kind == "rectangles":
            return kind, tuple((*positions(queries, 2), *positions(keys, 2)) for _ in range(draw(st.integers(0, 6))))
        if kind == "window":
            return kind, draw(_SIDES), draw(_SIDES)
        if kind == "blocks":
            size = draw(_SIZES), draw(_SIZES)
            return random_blocks(queries, keys, size, draw(_DENSITIES), draw(st.integers(0, 99)))
        if kind == "documents":
            return kind, (0, *positions(keys, draw(st.integers(0, 5))), keys)
        return CAUSAL

    return describe(draw(_TREES))
