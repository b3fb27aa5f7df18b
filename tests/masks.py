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


def descriptions(queries, keys):
    def run(length):
        return st.tuples(st.integers(0, length), st.integers(0, length)).map(sorted)

    rectangle = st.tuples(run(queries), run(keys)).map(lambda runs: (*runs[0], *runs[1]))
    side, size = st.none() | st.integers(0, 20), st.integers(2, 12)
    leaves = [
        st.tuples(st.just("rectangles"), st.lists(rectangle, max_size=6).map(tuple)),
        st.just(CAUSAL),
        st.tuples(st.just("window"), side, side),
    ]
    if queries and keys:
        density = st.sampled_from([0.2, 0.5, 0.8])
        leaves += [
            st.builds(
                random_blocks, st.just(queries), st.just(keys), st.tuples(size, size), density, st.integers(0, 99)
            )
        ]
    if queries == keys:
        leaves += [
            st.lists(st.integers(0, keys), max_size=5).map(lambda inner: ("documents", (0, *sorted(inner), keys)))
        ]
    return st.recursive(st.one_of(leaves), lambda inner: st.tuples(st.sampled_from("||&"), inner, inner), max_leaves=5)
