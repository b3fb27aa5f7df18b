"""A profile's contents. The fields are the keys of its JSON, and their types are what `file.py` accepts."""

import hashlib
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Backend = Literal["nccl", "gloo"]
Traffic = Literal["ring", "ulysses"]  # point to point, or all-to-all
ScheduleName = Literal["auto", "ring", "staged"]
Dtype = Literal["bfloat16", "float16", "float32"]


class Machine(NamedTuple):
    devices: tuple[str, ...]  # the models of the ranks' GPUs, or of their CPUs
    backend: Backend
    ranks: int
    ranks_per_node: int


class Shape(NamedTuple):
    """A call of self-attention."""

    tokens: int  # of the whole sequence
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: Dtype
    causal: bool = False
    window: int | None = None  # how many earlier keys a query sees; it comes with `causal`
    documents: int | None = None  # how many are packed into the sequence
    padding: bool = False  # there is a bool key mask
    training: bool = True

    @property
    def has_many_documents(self) -> bool:
        return (self.documents or 1) > 1


class Rates(NamedTuple):
    flop_rate: float  # a second, of unmasked attention that fills the device, in the shape's dtype and head size
    memory_rate: float  # bytes a second, read and written


class Link(NamedTuple):
    traffic: Traffic
    between_nodes: bool
    rate: float  # bytes a second that a rank sends
    latency: float  # seconds


class BlockTime(NamedTuple):
    kernel: str
    seconds: float


class MeshTime(NamedTuple):
    ring: int
    ulysses: int
    schedule: ScheduleName
    seconds: float


@dataclass(frozen=True, eq=False)
class Profile:
    """It hashes by identity, so a cache can take it as a key at no cost."""

    machine: Machine
    shape: Shape
    rates: Rates
    links: tuple[Link, ...]
    blocks: tuple[BlockTime, ...]  # best first, as are the meshes. The times are for the reader.
    meshes: tuple[MeshTime, ...]

    @cached_property
    def digest(self) -> str:
        """Of the contents, however the file spells them. It has 48 bits, which a float holds exactly."""
        return hashlib.blake2b(repr(astuple(self)).lower().encode(), digest_size=6).hexdigest()

    def link(self, traffic: Traffic, between_nodes: bool, backend: Backend) -> Link | None:
        measured = self.links if backend == self.machine.backend else ()
        return next((link for link in measured if (link.traffic, link.between_nodes) == (traffic, between_nodes)), None)

    def schedule(self, ring: int, ulysses: int) -> ScheduleName:
        return next((mesh.schedule for mesh in self.meshes if (mesh.ring, mesh.ulysses) == (ring, ulysses)), "auto")
