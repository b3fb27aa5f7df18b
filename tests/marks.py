"""Which cases of a test `make test` runs, and which wait for `make test-extended` or `make test-slow`."""

import pytest


def extended(*cases):
    """Cases for `parametrize` that `make test` leaves out. A tuple holds the arguments of one case."""
    return _marked(cases, pytest.mark.extended)


def slow(*cases):
    """Cases that `make test-extended`, and so CI, leaves out too."""
    return _marked(cases, pytest.mark.slow)


def all_extended_but(cases, *kept):
    assert set(kept) <= set(cases)
    return [*kept, *extended(*(case for case in cases if case not in kept))]


def sampled(cases, in_test=(), in_extended=()):
    """Return all of `cases`, of which those that are not named are slow."""
    named = {*in_test, *in_extended}
    assert named <= set(cases)
    return [*in_test, *extended(*in_extended), *slow(*(case for case in cases if case not in named))]


def _marked(cases, mark):
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark) for case in cases]
