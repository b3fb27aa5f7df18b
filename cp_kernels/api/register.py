"""`register_block`: anyone's kernel as a value of `block=`."""

from collections.abc import Callable

from torch import Tensor

from cp_kernels.blocks import quantized, registry
from cp_kernels.blocks.registered import Functions
from cp_kernels.runtime import programs


def register_block(
    name: str,
    forward: Callable[..., tuple[Tensor, Tensor]],
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]] | None = None,
) -> None:
    """Make a kernel available as `block=name`, in this process. Every rank registers it. `auto` never takes it.

    The kernel gets one block at a time: a rectangle of queries and keys, or a causal square. A built-in kernel computes
    whatever else a call has. Tensors are (batch, tokens, heads, dim) with a last stride of 1, and K/V may have fewer
    heads. The functions must not write to their inputs, and must return new tensors.

    Args:
        name: Registering it again replaces the kernel.
        forward: `forward(q, k, v, *, causal, scale)` returns `(out, lse)`: out in q's dtype, and lse in fp32 as
            (batch, tokens, heads), in natural log.
        backward: `backward(dout, q, k, v, out, lse, *, causal, scale)` returns the block's `(dq, dk, dv)`, in the
            inputs' dtype. `out` and `lse` are those over all of a query's keys, not only this block's.
            Default: a built-in kernel runs the backward.

    Raises:
        TypeError: A function is not callable.
        ValueError: The name is empty, or that of a built-in choice.
    """
    built_in = ("auto", *registry.NAMES, *quantized.READY)
    if not isinstance(name, str) or not name or name in built_in:
        raise ValueError(f"register_block got the name {name!r}; it must be a string other than {', '.join(built_in)}")
    if not callable(forward) or not (backward is None or callable(backward)):
        raise TypeError(f"register_block got {forward!r} and {backward!r}; it needs a function, and another or None")
    registry.REGISTERED[name] = Functions(forward, backward)
    programs.forget()
