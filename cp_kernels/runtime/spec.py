"""A call's spec: its checked arguments, as a few records. The ops' schema is derived from them."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, NamedTuple, get_type_hints

from torch import Tensor

from cp_kernels.blocks.contract import Sparsity
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.runner import Inputs
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.expression import parse
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.runtime.library import grid_from
from cp_kernels.runtime.options import Options

SymInt = Annotated[int, "the compiler may leave it symbolic"]
MaskKey = tuple[int, int, bytes | None, bytes | None]


class MaskSpec(NamedTuple):
    """A call's mask as it reaches an op. The compiler treats a tensor's values as data, so none recompiles."""

    left: SymInt = UNBOUNDED
    right: SymInt = UNBOUNDED
    documents: Tensor | None = None  # the boundaries: int64, on the CPU
    program: Tensor | None = None  # a `Mask`'s, likewise
    states: Tensor | None = None  # these two are a `Sparsity`'s, on the device. No plan depends on their values
    patterns: Tensor | None = None

    def key(self) -> MaskKey:
        """What `decode_mask` takes. Bytes hash faster than numbers."""
        left, right, documents, program, *_ = self
        return (
            left,
            right,
            None if documents is None else documents.numpy().tobytes(),
            None if program is None else program.numpy().tobytes(),
        )

    def sparsity(self) -> Sparsity | None:
        if self.states is None or (chosen := decode_mask(*self.key()).chosen) is None:
            return None
        return Sparsity(self.states, self.patterns, chosen.needed.q_size, chosen.needed.k_size)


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
    drawn_seed: Tensor | None = None  # this rank's, where dropout was given none: int64, on the CPU
    key_states: Tensor | None = None  # what an integration knows of the key mask, as `padding.py` describes


_RECORDS: Sequence[Any] = (Inputs, MaskSpec, Options, Placement)
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    SymInt: "SymInt",
    int: "int",
    int | None: "SymInt?",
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


SCHEMA = ", ".join([*map(schema_of, _RECORDS), "bool training", "Tensor? drawn_seed", "Tensor? key_states"])


def flatten(spec: Spec) -> list[Any]:
    """The arguments of `SCHEMA`."""
    return [*spec.inputs, *spec.mask, *spec.options, *spec.placement, *spec[len(_RECORDS) :]]


def unflatten(arguments: Sequence[Any]) -> Spec:
    remaining = iter(arguments)
    return Spec(*[record(*islice(remaining, len(record._fields))) for record in _RECORDS], *remaining)


@sized_cache(64, 8 << 20, lambda _, left, right, documents, program: 6 * len((documents or b"") + (program or b"")))
def decode_mask(left: int, right: int, documents: bytes | None, program: bytes | None) -> Visibility:
    mask = Visibility(left, right, None if documents is None else tuple(memoryview(documents).cast("q")))
    return mask if program is None else mask.intersected(parse(memoryview(program).cast("q")))
