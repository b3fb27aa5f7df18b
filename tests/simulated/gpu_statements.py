"""Find the statements that only a GPU reaches, from the source alone.

One is such if it uses torch's CUDA bindings, if it is on the GPU's side of a test of the device, or if it is in a
function that is named only on that side. So are the statements of `ADAPTERS`, but for those that decline a call.
"""

import ast
import re
from collections import defaultdict
from typing import NamedTuple

ADAPTERS = ("blocks/cudnn*.py", "blocks/flash/*.py", "blocks/aten/efficient.py", "blocks/quantized.py")

_ON_ANY_DEVICE = ("why_not", "__init__")  # how the names of an adapter's other functions start

# Without the questions that a CPU answers too.
_BINDING = re.compile(
    r"torch\.cuda\.(?!is_available|is_initialized|device_count)|torch\._C\._cuda|torch\.backends\.cudnn\.version"
    r"|torch\.accelerator\.current_device|dist\.ProcessGroupNCCL|triton\.runtime\.driver"
)
_TRUE_ON_GPU = re.compile(r".*(== '(cuda|nccl)'|\.is_cuda|cuda\.is_(available|initialized)\(\))|(\w+_)?(nccl|on_gpu)")
_FALSE_ON_GPU = re.compile(r".*(!= '(cuda|nccl)'|== 'cpu'|\.is_cpu|INTERPRETED\.value)|on_cpu")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LEAVING = (ast.Return, ast.Raise, ast.Continue, ast.Break)


class Statement(NamedTuple):
    function: str  # its qualified name, without the module's
    path: object
    lines: range  # without those of the statements inside it
    names: frozenset  # that it mentions
    is_guarded: bool  # by a test of the device
    uses_binding: bool


def gpu_statements(package):
    adapters = {path for pattern in ADAPTERS for path in package.glob(pattern)}
    statements = [
        statement
        for path in sorted({*package.rglob("*.py"), *package.glob("triton_kernels/*.py")})
        for statement in _walk(ast.parse(path.read_text()).body, path, (), False, path in adapters)
    ]
    mentions = defaultdict(list)
    for statement in statements:
        for name in statement.names:
            mentions[name].append(statement)

    found = {statement for statement in statements if statement.is_guarded}
    while more := {
        statement
        for statement in set(statements) - found
        if statement.function
        and (callers := mentions[statement.function.rpartition(".")[2]])
        and found.issuperset(callers)
    }:
        found |= more
    return [
        statement for statement in statements if statement.function and (statement in found or statement.uses_binding)
    ]


def _walk(body, path, scope, in_function, on_gpu):
    for node in body:
        inner = [block for field in ("body", "orelse", "finalbody") if (block := getattr(node, field, None))]
        inner += [part.body for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))]
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            inside = on_gpu and not node.name.startswith(_ON_ANY_DEVICE)
            yield from _walk(node.body, path, (*scope, node.name), isinstance(node, _FUNCTIONS), inside)
            continue
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring, or "..."
            continue
        if own := [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.withitem)]:
            parts = [part for child in own for part in ast.walk(child)]
            names = {_name_of(part) for part in parts}
            uses_binding = any(isinstance(part, ast.Attribute) and _BINDING.match(ast.unparse(part)) for part in parts)
            lines = range(node.lineno, max(inner[0][0].lineno, node.lineno + 1) if inner else node.end_lineno + 1)
            function = ".".join(scope) if in_function else ""
            yield Statement(function, path, lines, frozenset(names), in_function and on_gpu, uses_binding)
        if not isinstance(node, ast.If):
            for block in inner:
                yield from _walk(block, path, scope, in_function, on_gpu)
            continue
        if_true, if_false = _implies_gpu(node.test, True), _implies_gpu(node.test, False)
        yield from _walk(node.body, path, scope, in_function, on_gpu or if_true)
        yield from _walk(node.orelse, path, scope, in_function, on_gpu or if_false)
        on_gpu = on_gpu or (if_false and isinstance(node.body[-1], _LEAVING))


def _name_of(node):
    """Empty for what is torch's, which may share a name with a function of ours."""
    if isinstance(node, ast.Attribute):
        return "" if ast.unparse(node).startswith("torch.") else node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _implies_gpu(test, outcome):
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _implies_gpu(test.operand, not outcome)
    if isinstance(test, ast.BoolOp):
        holds_for_each = isinstance(test.op, ast.And) == outcome
        return (any if holds_for_each else all)(_implies_gpu(value, outcome) for value in test.values)
    return bool((_TRUE_ON_GPU if outcome else _FALSE_ON_GPU).fullmatch(ast.unparse(test)))
