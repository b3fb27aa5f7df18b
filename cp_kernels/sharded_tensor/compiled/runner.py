"""`Runner`: what Dynamo calls in place of a compiled graph that has sharded tensors."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import SymInt, Tensor, fx

from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor.aliases import Buffer, note_write
from cp_kernels.sharded_tensor.compat import shares_memory
from cp_kernels.sharded_tensor.compiled import compat
from cp_kernels.sharded_tensor.compiled.recorder import Recorder
from cp_kernels.sharded_tensor.compiled.variants import Variants
from cp_kernels.sharded_tensor.domain import Domain, looked_up
from cp_kernels.sharded_tensor.tensor import Wrapper, release

_MOST_LAYOUTS = 64


@dataclass(frozen=True)
class _Program:
    """The compiled graph for one layout."""

    run: Callable[..., Any]
    constants: list[Any]
    written: list[int]  # the inputs that it changes in place
    outputs: list[Wrapper | None]  # the form of each sharded one, with no rows
    relatives: list[Wrapper | None]  # and of each sharded input. Their buffers tell which share memory.


class Runner:
    def __init__(self, traced: fx.GraphModule, backend: compat.Backend) -> None:
        self._traced, self._variants = traced, Variants(traced, backend)
        self._programs: dict[tuple[Any, ...], _Program | None] = {}
        self._domains: list[Domain] = []  # those whose state the graph's steps read
        nodes = traced.graph.find_nodes(op="placeholder")
        examples = list(map(compat.example_of, nodes))
        self._tensors = [
            at for at, x in enumerate(examples) if isinstance(x, Tensor) and not compat.is_number(nodes[at])
        ]
        self._numbers = [at for at in range(len(nodes)) if at not in self._tensors]
        self._dynamic = [at for at in self._tensors if any(isinstance(size, SymInt) for size in examples[at].shape)]

    def __call__(self, *given: Any) -> Any:
        inputs, shards = list(given), {}
        for at in self._tensors:
            if isinstance(x := given[at], Wrapper):
                inputs[at] = x.rows if x.domain.is_open else release(x)
                shards[at] = x
        key = self._key(inputs, shards)
        if key not in self._programs:
            program = self._prepare(given, inputs)
            if len(self._programs) >= _MOST_LAYOUTS:
                del self._programs[next(iter(self._programs))]
            self._programs[key := self._key(inputs, shards)] = program
        program = self._programs[key]
        if program is None or self._writes_an_alias(program.written, inputs):
            return self._traced(*given)
        results = program.run(*[inputs[at] for at in self._tensors], *program.constants)
        return _wrap(results, program, shards)

    def _key(self, inputs: list[Any], shards: dict[int, Wrapper]) -> tuple[Any, ...]:
        """All that a recording depends on, and Dynamo's guards do not cover."""
        return (
            *[x.item() if isinstance(x := inputs[at], Tensor) else x for at in self._numbers],
            *[
                (x.shape, x.stride(), x.storage_offset(), x.requires_grad)
                for at in (*self._dynamic, *shards)
                if (x := inputs[at]) is not None
            ],
            *[(x.layout_key(), x.domain.is_open) for x in shards.values()],
            *[(domain.grid, domain.shapes) for domain in self._domains],
        )

    def _prepare(self, given: Sequence[Any], inputs: list[Any]) -> _Program | None:
        """Return None if the graph must run eagerly, which is as exact."""
        open_inputs = [
            x if isinstance(x, Wrapper) and x.domain.is_open else rows for x, rows in zip(given, inputs, strict=True)
        ]
        try:
            with Patches() as patches, looked_up(lambda domain: self._use(domain, patches)):
                recorded = Recorder(self._traced, open_inputs, self._numbers)
        except Exception as error:  # if the fault is the model's, the eager run raises it
            return _eager(f"{type(error).__name__}: {error}")
        if self._writes_an_alias(recorded.written, inputs):
            return _eager("it writes to an input that shares its memory with another")
        compiled = self._variants.compile(recorded, [inputs[at] for at in self._tensors])
        if compiled is None:
            return _eager("it has reached torch._dynamo.config.recompile_limit")
        return _Program(*compiled, recorded.written, _forms(recorded.outputs), _forms(recorded.inputs))

    def _use(self, domain: Domain, patches: Patches) -> None:
        self._domains += [domain] * (domain not in self._domains)
        patches.set(domain, "is_open", True)  # the graph itself may begin the model's call

    def _writes_an_alias(self, written: list[int], inputs: list[Any]) -> bool:
        return any(shares_memory(inputs[at], inputs[other]) for at in written for other in self._tensors if other != at)


def _eager(reason: str) -> _Program | None:
    warnings.warn(f"a graph on sharded tensors is not compiled, and runs eagerly: {reason}", stacklevel=1)
    return None


def _forms(values: Sequence[Any]) -> list[Wrapper | None]:
    return [x.holding(None) if isinstance(x, Wrapper) else None for x in values]


def _wrap(results: Sequence[Any], program: _Program, shards: dict[int, Wrapper]) -> list[Any]:
    """Return the results as sharded tensors, which share buffers as the fake ones did."""
    buffers: dict[int, Buffer] = {}  # the real one, by the id of a fake one and of its family
    for at, x in shards.items():
        if (form := program.relatives[at]) is not None:
            buffers[id(form.buffer)] = buffers[id(form.buffer.writes)] = x.buffer
            if at in program.written:
                note_write(x.buffer)
    outputs = list(results)
    for at, form in enumerate(program.outputs):
        if form is not None:
            family = id(form.buffer.writes)
            buffer = buffers.setdefault(id(form.buffer), Buffer(buffers.get(family)))
            buffers.setdefault(family, buffer)
            outputs[at] = form.with_rows(results[at], buffer)
    for x in [x for x in shards.values() if x.domain.is_open][:1]:
        for result, form in zip(results, program.outputs, strict=True):
            if form is None and isinstance(result, Tensor):
                x.domain.note_whole(result)
    return outputs
