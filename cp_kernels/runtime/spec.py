"""A call's spec: its checked arguments, as a few records. The ops' schema is derived from them."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Annotated, Any, NamedTuple, get_type_hints

from torch import Tensor

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.runner import Inputs
from cp_kernels.plan.mask import UNBOUNDED, Mask
from cp_kernels.runtime.library import grid_from
from cp_kernels.runtime.options import Options

SymInt = Annotated[int, "the compiler may leave it symbolic"]


class MaskSpec(NamedTuple):
    """A `Mask` as it reaches an op. The compiler treats a tensor's values as data, so new ones do not recompile."""

    left: SymInt = UNBOUNDED
    right: SymInt = UNBOUNDED
    documents: Tensor | None = None  # the boundaries: int64, on the CPU

    def values(self) -> tuple[int, int, tuple[int, ...] | None]:
        """What `decode_mask` takes, which can be hashed."""
        return self.left, self.right, None if self.documents is None else tuple(self.documents.tolist())


class Placement(NamedTuple):
    """Where the tokens are."""

    query_layout: Tensor | None  # as `layouts.encode` gives it; None: one device, in order
    key_layout: Tensor | None
    gathered_queries: SymInt  # of this rank's Ulysses group
    gathered_keys: SymInt
    place: list[int]  # the last three are the grid's fields
    ring_group: str
    ulysses_group: str

    @property
    def grid(self) -> Grid:
        return grid_from(self.place, self.ring_group, self.ulysses_group)


class Spec(NamedTuple):
    inputs: Inputs
    mask: MaskSpec
    options: Options
    placement: Placement
    training: bool  # a backward pass may follow


_RECORDS: Sequence[Any] = (Inputs, MaskSpec, Options, Placement)
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    SymInt: "SymInt",
    int: "int",
    list[int]: "int[]",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}


def schema_of(record: Any) -> str:
    """A record's fields as an op's arguments."""
    hints = get_type_hints(record, include_extras=True)
    types = {name: hint if hint in _SCHEMA_TYPES else hint.__origin__ for name, hint in hints.items()}
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in types.items())


SCHEMA = ", ".join([*map(schema_of, _RECORDS), "bool training"])


def flatten(spec: Spec) -> list[Any]:
    """The arguments of `SCHEMA`."""
    return [*spec.inputs, *spec.mask, *spec.options, *spec.placement, spec.training]


def unflatten(arguments: Sequence[Any]) -> Spec:
    remaining = iter(arguments)
    return Spec(*[record(*islice(remaining, len(record._fields))) for record in _RECORDS], *remaining)


def decode_mask(left: int, right: int, boundaries: tuple[int, ...] | None, length: int) -> Mask:
    if boundaries is None:
        return Mask(left, right)
    if not boundaries or boundaries[0] != 0 or boundaries[-1] != length:
        ends = f"runs from {boundaries[0]} to {boundaries[-1]}" if boundaries else "is empty"
        raise ValueError(
            f"cu_seqlens {ends}; it must run from 0 to the whole sequence's length, {length}. "
            f"If padding follows, append {length}. If it runs over batch x tokens, reshape the tensors to a batch of 1"
        )
    for before, after in pairwise(boundaries):
        if after < before:
            raise ValueError(f"cu_seqlens has {after} after {before}; it must ascend (boundaries, not lengths)")
    return Mask(left, right, boundaries)
