"""From Dynamo's graph on whole shapes to a graph on this rank's rows, for one layout."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from cp_kernels.compat import tree_leaves, version
from cp_kernels.sharded_tensor import steps
from cp_kernels.sharded_tensor.compat import is_fake
from cp_kernels.sharded_tensor.compiled import compat
from cp_kernels.sharded_tensor.dispatch import name_of
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper

REGION = "checkpoint"  # a node's `meta` holds the call of `checkpoint` that it came from
_SYMBOLS = (SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True, eq=False)
class Region:
    options: dict[str, Any]


class Recorder(TorchFunctionMode):
    """Runs a graph on fake tensors, and records each op on plain ones: the graph's own, and those of the rules.

    Attributes:
        graph: The result. Its inputs are the tensors among the given ones, with rows for shards, then `constants`.
        constants: The real tensors that the rules made, such as encoded layouts.
        varying: The numbers that may be others for another length.
        inputs, outputs: The fake forms of the graph's, sharded tensors included.
    """

    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], numbers: Sequence[int]) -> None:
        """The inputs at `numbers` are Python's, although Dynamo passes a float as a tensor."""
        super().__init__()
        self.graph, self._fakes = fx.Graph(), compat.Fakes()
        self.constants: list[Tensor] = []
        self.varying: set[int] = set()
        self.modules: dict[str, Any] = {}
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}  # by the id of a value, which this keeps alive
        self._region: Region | None = None
        self._last_input: fx.Node | None = None
        with compat.compiling():
            placeholders = traced.graph.find_nodes(op="placeholder")
            self.inputs = [x if at in numbers else self._input(placeholders[at], x) for at, x in enumerate(inputs)]
            rows = [x.rows if isinstance(x, Wrapper) else x for x in self.inputs]
            versions = {at: version(x) for at, x in enumerate(rows) if is_fake(x) and not x.is_inference()}
            self.outputs = self._run(traced, self.inputs)
            self.written = [at for at, before in versions.items() if version(rows[at]) != before]
            self.graph.output(self._in_graph(tuple(x.rows if isinstance(x, Wrapper) else x for x in self.outputs)))

    def _input(self, node: fx.Node, value: Any) -> Any:
        fake = self._fakes.add(value.rows if isinstance(value, Wrapper) else value)
        self._placeholder(fake).meta.update({key: node.meta[key] for key in ("tensor_dict",) if key in node.meta})
        return value.with_rows(fake) if isinstance(value, Wrapper) else fake

    def _placeholder(self, value: Tensor) -> fx.Node:
        with self.graph.inserting_after(self._last_input) if self._last_input else self.graph.inserting_before():
            self._last_input = self.graph.placeholder(f"input{len(self._fakes.inputs)}")
        self._nodes[id(value)] = value, self._last_input
        return self._last_input

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            else:
                values[node] = self._call(node, _mutable(args), dict(_mutable(kwargs)))
            self._note_varying(compat.example_of(node), values[node])
        raise AssertionError("a graph ends with its output")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.op == "call_module":
            raise NotImplementedError(f"the graph calls the module {node.target}")
        target: Any = node.target
        if target is compat.CHECKPOINT:
            outer, self._region = self._region, self._region or Region(kwargs)
            outputs = self._run(args[0], args[1:])
            self._region = outer
            return outputs
        if target is operator.getitem and isinstance(args[0], (tuple, list)):
            return args[0][args[1]]
        leaves = tree_leaves((args, kwargs))
        if target is steps.node:
            target, args = steps.FUNCTIONS[args[0]], args[2:]
        elif not any(isinstance(x, Wrapper) for x in leaves):
            if target == "item" and not is_fake(args[0]):  # a float
                return args[0].item()
            return self._record(target, args, kwargs)
        elif any(isinstance(x, fx.GraphModule) for x in leaves):
            raise NotImplementedError(f"{name_of(target)} takes a sharded tensor")
        with self:
            return _invoke(target, args, kwargs)

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Wrapper) for kind in types):
            with self:
                return Wrapper.__torch_function__(op, types, args, kwargs)
        if op is not torch.randint and not any(id(x) in self._nodes for x in tree_leaves((args, kwargs)) if is_fake(x)):
            return op(*args, **kwargs)  # it makes a constant. A rule draws only seeds, which are none.
        name = name_of(op)
        if getattr(op, "__name__", "") == "__get__":
            return self._record(getattr, (args[0], name), {})
        if name == "__setitem__" or getattr(Tensor, name, None) is op:
            return self._record(
                {"__setitem__": operator.setitem, "__getitem__": operator.getitem}.get(name, name), args, kwargs
            )
        return self._record(op, args, kwargs)

    def _record(self, target: Any, args: Any, kwargs: Any) -> Any:
        with self._fakes.mode:
            result = _invoke(target, args, kwargs)
        if _is_constant(result) or (target is getattr and not isinstance(result, (Tensor, tuple))):
            return result
        kind = "call_method" if isinstance(target, str) else "call_function"
        self._name(result, self._add(kind, target, *self._in_graph((tuple(args), kwargs))))
        return result

    def _add(self, kind: str, target: Any, args: Any = (), kwargs: Any = None) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta[REGION] = self._region
        return node

    def _name(self, value: Any, node: fx.Node) -> None:
        """Make later uses of `value`, or of its parts, refer to `node`."""
        if isinstance(value, (tuple, list)):
            for index, part in enumerate(value):
                if part is not None and not _is_constant(part):
                    self._name(part, self._add("call_function", operator.getitem, (node, index)))
        elif value is not None:
            self._nodes[id(value)] = value, node

    def _in_graph(self, values: Any) -> Any:
        def convert(value: Any) -> Any:
            if id(value) not in self._nodes:
                if isinstance(value, Tensor):
                    assert not is_fake(value), "every fake tensor is the result of a recorded op"
                    self.constants.append(value)
                    self._fakes.add(value)
                    self._placeholder(value)
                elif isinstance(value, fx.GraphModule):
                    self.modules[name := f"body{len(self.modules)}"] = value
                    return self._add("get_attr", name)
                elif isinstance(value, _SYMBOLS):
                    raise NotImplementedError("a size depends on a tensor's values")
                else:
                    return value
            return self._nodes[id(value)][1]

        return map_aggregate(_mutable(values), convert)

    def _note_varying(self, example: Any, value: Any) -> None:
        if isinstance(example, SymInt) and isinstance(value, int):
            self.varying.add(value)
        elif isinstance(example, Tensor) and isinstance(value, Tensor):
            dims = [dim for dim, size in enumerate(example.shape) if isinstance(size, SymInt)]
            self.varying.update(size for dim in dims if isinstance(size := value.shape[dim], int))
            if type(value) is ShardedTensor and value.axis in dims:
                self.varying.update(value.ownership.sizes())


def _invoke(target: str | Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (isinstance(value, tuple) and all(map(_is_constant, value)))


def _mutable(value: Any) -> Any:
    """Return a nest of plain tuples, lists and dicts. fx has its own kinds, and cannot hold a `torch.Size`."""
    if isinstance(value, dict):
        return {key: _mutable(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        return (list if isinstance(value, list) else tuple)(map(_mutable, value))
    return value
