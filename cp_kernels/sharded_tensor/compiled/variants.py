"""Compiling recorded graphs, so that those that differ only in their numbers share the result."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from cp_kernels.sharded_tensor.compiled import compat
from cp_kernels.sharded_tensor.compiled.recorder import REGION, Recorder


@dataclass(frozen=True)
class _Variant:
    """One compilation. Of the ints in its graph's arguments, it takes those at `taken` after its tensors."""

    structure: list[Any]
    numbers: list[int]
    taken: list[int]
    holds: Callable[[Sequence[Any]], bool]
    run: Callable[..., Any]

    def serves(self, structure: list[Any], numbers: list[int], tensors: list[Tensor]) -> bool:
        if structure != self.structure:
            return False
        changed = {at for at, (own, other) in enumerate(zip(self.numbers, numbers, strict=True)) if own != other}
        return changed <= set(self.taken) and self.holds([*tensors, *[numbers[at] for at in self.taken]])


class Variants:
    """The compilations of one of Dynamo's graphs."""

    def __init__(self, traced: fx.GraphModule, backend: compat.Backend) -> None:
        self._traced, self._backend = traced, backend
        self._variants: list[_Variant] = []

    def compile(self, recorded: Recorder, inputs: list[Tensor]) -> tuple[Callable[..., Any], list[Any]] | None:
        """Return the compiled graph, and its arguments after `inputs`. Return None if there have been too many."""
        tensors, (structure, numbers) = [*inputs, *recorded.constants], _describe(recorded.graph)
        structure += [(x.dtype, x.device, x.ndim, x.requires_grad) for x in tensors]
        variant = next((each for each in self._variants if each.serves(structure, numbers, tensors)), None)
        if variant is None:
            if len(self._variants) >= compat.most_compilations():
                return None
            self._variants.append(variant := self._compile(recorded, structure, numbers, tensors))
        return variant.run, [*recorded.constants, *[numbers[at] for at in variant.taken]]

    def _compile(self, recorded: Recorder, structure: list[Any], numbers: list[int], tensors: list[Tensor]) -> _Variant:
        """A number that only happens to equal a varying one becomes a symbol too, which the guards make harmless."""
        varying, fakes = recorded.varying - {0, 1}, compat.Fakes()
        for earlier in (each.numbers for each in self._variants if each.structure == structure):
            varying |= {number for number, before in zip(numbers, earlier, strict=True) if number != before}
        taken = [at for at, number in enumerate(numbers) if number in varying]
        for x in tensors:
            fakes.add(x, [dim for dim, size in enumerate(x.shape) if size in varying])
        for at in taken:
            fakes.add(numbers[at])
        _take_as_inputs(recorded.graph, set(taken))
        modules = recorded.modules | _restore_checkpoints(recorded.graph, recorded.modules)
        run = fakes.compile(fx.GraphModule(modules, recorded.graph), self._traced, self._backend)
        return _Variant(structure, numbers, taken, fakes.guard(), run)


def _replace_numbers(graph: fx.Graph, replace: Callable[[int], Any]) -> Iterator[tuple[fx.Node, Any]]:
    """Yield each node, and its arguments with `replace(n)` for each int n. An index into a tuple is no number."""
    for node in list(graph.nodes):
        arguments = node.args, node.kwargs
        if not (node.target is operator.getitem and type(node.args[1]) is int):
            arguments = map_aggregate(arguments, lambda x: replace(x) if type(x) is int else x)
        yield node, arguments


def _describe(graph: fx.Graph) -> tuple[list[Any], list[int]]:
    """Return what the graph does, without its ints, and those."""
    numbers: list[int] = []
    described = [(node.target, str(arguments)) for node, arguments in _replace_numbers(graph, numbers.append)]
    return list(described), numbers


def _take_as_inputs(graph: fx.Graph, taken: set[int]) -> None:
    first = next(node for node in graph.nodes if node.op != "placeholder")
    seen = 0

    def replace(number: int) -> Any:
        nonlocal seen
        seen += 1
        if seen - 1 not in taken:
            return number
        with graph.inserting_before(first):
            return graph.placeholder(f"number{seen}")

    for node, (args, kwargs) in _replace_numbers(graph, replace):
        node.args, node.kwargs = args, kwargs


def _restore_checkpoints(graph: fx.Graph, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Move the nodes of each checkpoint into a graph of their own again. Return those graphs, by name."""
    bodies: dict[str, nn.Module] = {}
    for region, nodes in [
        (key, list(run)) for key, run in groupby(list(graph.nodes), lambda node: node.meta.get(REGION))
    ]:
        if region is None:
            continue
        inside, body, copies = set(nodes), fx.Graph(), {}
        inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        copies = {x: body.placeholder(x.name) for x in inputs}
        for node in nodes:
            copies[node] = body.node_copy(node, copies.__getitem__)
        body.output(tuple(copies[node] for node in outputs))
        bodies[name := f"checkpoint{len(bodies)}"] = fx.GraphModule(modules, body)
        with graph.inserting_before(nodes[0]):
            call = graph.call_function(
                compat.CHECKPOINT, (graph.create_node("get_attr", name), *inputs), region.options
            )
            for index, node in enumerate(outputs):
                result = graph.call_function(operator.getitem, (call, index))
                node.replace_all_uses_with(result, partial(_is_outside, inside))
        for node in reversed(nodes):
            graph.erase_node(node)
    return bodies


def _is_outside(inside: set[fx.Node], user: fx.Node) -> bool:
    return user not in inside
