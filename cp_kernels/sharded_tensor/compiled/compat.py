"""The compiler's private API. Importing this imports the compiler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi, names_in

_SHAPES = "torch.fx.experimental.symbolic_shapes"

COMPILER = PrivateApi(
    "torch",
    "compiling a model on sharded tensors",
    (
        "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
        "torch._dynamo.source:LocalSource",
        "torch._dynamo.config:recompile_limit",
        *names_in("torch._guards", "TracingContext", "tracing"),
        "torch._subclasses.fake_tensor:FakeTensorMode",
        *names_in(_SHAPES, "ShapeEnv.produce_guards_expression", "ShapeEnv.evaluate_guards_expression"),
        *names_in("torch._inductor.config", "reorder_for_peak_memory", "reorder_for_locality"),
        "torch._higher_order_ops.wrap:tag_activation_checkpoint",
        "torch.compiler:_is_compiling_flag",
        "torch._C:_functions.DelayedError",
    ),
    instead="leave torch.compile off",
)
COMPILER.require()

from torch._dynamo.source import LocalSource  # noqa: E402
from torch._dynamo.symbolic_convert import InstructionTranslator  # noqa: E402
from torch._guards import TracingContext, tracing  # noqa: E402
from torch._higher_order_ops.wrap import tag_activation_checkpoint  # noqa: E402
from torch._inductor import config as inductor_config  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext  # noqa: E402

CHECKPOINT: Any = tag_activation_checkpoint
Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def replace_backend(runner: Callable[[fx.GraphModule, Backend], Callable[..., Any]]) -> None:
    """Make the graph that is being traced run as `runner(graph, the user's backend)`. Other graphs are unaffected."""
    output: Any = InstructionTranslator.current_tx().output
    if not isinstance(output.compiler_fn, _Replaced):
        output.compiler_fn = _Replaced(runner, output.compiler_fn)


class _Replaced:
    def __init__(self, runner: Callable[[fx.GraphModule, Backend], Callable[..., Any]], backend: Backend) -> None:
        self._runner, self._backend = runner, backend

    def __call__(self, graph: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        return self._runner(graph, self._backend)


def plain_fake(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a fake tensor of the graph that is being traced."""
    with InstructionTranslator.current_tx().output.fake_mode:
        return torch.empty_strided(size, stride, dtype=dtype, device=device)


def example_of(node: fx.Node) -> Any:
    """Return the value that Dynamo gave a node. A size that it expects to change is a SymInt."""
    return node.meta.get("example_value")


def is_number(placeholder: fx.Node) -> bool:
    """Whether Dynamo passes a Python float here, as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def most_compilations() -> int:
    return torch._dynamo.config.recompile_limit


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, `torch.compiler.is_compiling()` holds. Afterwards, the modes that a graph may switch are as before."""
    with Patches() as patches, ExitStack() as modes:
        patches.set(torch.compiler, "_is_compiling_flag", True)
        modes.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for device in ("cpu", "cuda"):
            modes.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            modes.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        yield


class Fakes:
    """The fake inputs of one graph, and the conditions on their sizes."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self.inputs: list[Any] = []

    def add(self, value: Tensor | int, varying: Sequence[int] = ()) -> Any:
        """Return a SymInt for an int, or a fake tensor whose dims `varying` are symbolic."""
        source, shapes = LocalSource(f"input{len(self.inputs)}"), self.mode.shape_env
        assert shapes is not None
        if isinstance(value, int):
            symbol = shapes.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
            self.inputs.append(shapes.create_symintnode(symbol, hint=value, source=source))
        elif type(value) is not Tensor:  # a parameter, or a quantized weight
            self.inputs.append(self.mode.from_tensor(value, static_shapes=True, source=source))
        else:
            kinds = [DimDynamic.DYNAMIC if dim in varying else DimDynamic.STATIC for dim in range(value.ndim)]
            context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
            # Detached, or the sizes of a view's base would be symbols too.
            fake: Any = self.mode.from_tensor(value.detach(), source=source, symbolic_context=context)
            if value.requires_grad:
                with self.mode, torch.enable_grad():
                    fake.requires_grad_()
                    fake = fake if value.is_leaf else torch._C._functions.DelayedError("", 1)(fake)
            self.inputs.append(fake)
        return self.inputs[-1]

    def compile(self, graph: fx.GraphModule, traced: fx.GraphModule, backend: Backend) -> Callable[..., Any]:
        """Compile `graph`, which takes these inputs and was made from Dynamo's graph `traced`."""
        graph.meta.update(traced.meta)
        graph._param_name_to_source = {}  # type: ignore[assignment]
        # As in Dynamo's graphs, each symbolic size is an input too. A pass that rewrites `size / 2` looks for its node.
        shapes = {at: x.shape for at, x in enumerate(self.inputs) if isinstance(x, Tensor)}
        sizes = [(at, dim) for at, shape in shapes.items() for dim, size in enumerate(shape) if type(size) is not int]
        inputs = [*self.inputs, *[shapes[at][dim] for at, dim in sizes]]
        with graph.graph.inserting_before(next(node for node in graph.graph.nodes if node.op != "placeholder")):
            for at, dim in sizes:
                graph.graph.placeholder(f"size{dim}_of_{at}")
        graph.recompile()
        for index, (node, fake) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)):
            node._dynamo_source = LocalSource(f"input{index}")  # with these, CUDA graphs do not copy the weights
            node.meta["example_value"] = fake
        # The ranks' graphs differ in their sizes, and must still communicate in one order.
        in_order = inductor_config.patch(reorder_for_peak_memory=False, reorder_for_locality=False)
        with tracing(TracingContext(self.mode)), in_order:
            run = backend(graph, inputs)
        return (lambda *given: run(*given, *[given[at].shape[dim] for at, dim in sizes])) if sizes else run

    def guard(self) -> Callable[[Sequence[Any]], bool]:
        """Return the test of whether real inputs meet all conditions that tracing and compiling have relied on."""
        shapes = self.mode.shape_env
        assert shapes is not None
        is_checked = [not isinstance(x, Tensor) or type(x).__name__ == "FakeTensor" for x in self.inputs]
        checked = [x for x, is_in in zip(self.inputs, is_checked, strict=True) if is_in]
        code = shapes.produce_guards_expression(checked, ignore_static=False)

        def holds(inputs: Sequence[Any]) -> bool:
            real = [x for x, is_in in zip(inputs, is_checked, strict=True) if is_in]
            return code is None or shapes.evaluate_guards_expression(code, real)

        return holds
