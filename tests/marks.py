"""Which cases of a test `make test` runs, and which wait for `make test-extended`."""

import pytest


def extended(*cases):
    """Cases for `parametrize` that `make test` leaves out. A tuple holds the arguments of one case."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.extended) for case in cases]


def all_extended_but(cases, *kept):
    assert set(kept) <= set(cases)
    return [*kept, *extended(*(case for case in cases if case not in kept))]
