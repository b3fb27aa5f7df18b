"""A runner that records its passes on tapes, and the kernels as those see them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import BackwardPass, ForwardPass, Kernel, KernelRequest
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.runner import Gradients, Inputs, Results, Runner
from cp_kernels.peers.recovery import Recovery
from cp_kernels.tape import Taped, atomic, with_atomic

_INPUTS = len(Inputs._fields)


class Replaying:
    """`inner` must launch only through `atomic_kernel` and `atomic_ops`, and send only through `recovery`."""

    def __init__(self, inner: Runner, recovery: Recovery | None) -> None:
        def forward(*inputs: Any) -> Results:
            return inner.forward(Inputs(*inputs))

        def backward(dout: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Gradients:
            return inner.backward(Inputs(*rest[:_INPUTS]), Results(out, lse, list(rest[_INPUTS:])), dout)

        recovers = None if recovery is None else recovery.resumes
        self._forward, self._backward, self._inner = Taped(forward, recovers), Taped(backward, recovers), inner

    def forward(self, inputs: Inputs) -> Results:
        return self._forward(*inputs)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        return self._backward(dout, results.out, results.lse, *inputs, *results.saved)

    def describe(self, inputs: Inputs) -> str:
        return self._inner.describe(inputs)


def atomic_ops(ops: FusedOps) -> FusedOps:
    return with_atomic(ops, "merge", "accumulate", "pack", "unpack", "copy", "dense")


def atomic_kernel(kernel: Kernel) -> Kernel:
    """A blockwise kernel's cuts and merges go on the tape, around its launches. Any other's passes stay as they are."""
    return with_atomic(kernel, "forward", "backward") if isinstance(kernel, BlockwiseKernel) else _AtomicKernel(kernel)


class _AtomicKernel:
    def __init__(self, inner: Kernel) -> None:
        self.name, self._inner = inner.name, inner

    def why_not(self, request: KernelRequest) -> str | None:
        return self._inner.why_not(request)

    def start_forward(self, *arguments: Any) -> ForwardPass:
        return _start(self._inner.start_forward, *arguments)

    def start_backward(self, *arguments: Any) -> BackwardPass:
        return _start(self._inner.start_backward, *arguments)


class _AtomicPass:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    @atomic
    def step(self, *arguments: Any) -> Any:
        return self._inner.step(*arguments)

    @atomic
    def finish(self) -> Any:
        return self._inner.finish()


@atomic
def _start(start: Callable[..., Any], *arguments: Any) -> Any:
    return _AtomicPass(start(*arguments))
