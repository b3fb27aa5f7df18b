"""One call of a parallelized pipeline: the ranks stop together, and share its autoencoders and its guidance.

Only the pipeline's own use of those is shared. A callback's may happen on one rank alone. And before each step that
needs all ranks they meet on the host, so that a rank that alone wants to decode does that by itself.
"""

import sys
import traceback
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial
from types import FrameType
from typing import Any

from torch import nn

from cp_kernels.integrations.diffusers import autoencoder, components, foreign
from cp_kernels.integrations.diffusers.guidance import FLAGS, Guidance, Halves
from cp_kernels.model import compat
from cp_kernels.model.inputs import Summary, digest
from cp_kernels.model.state import THREAD, Parallelism, parallelism_of
from cp_kernels.patches import Patches
from cp_kernels.peers.agreement import refusal, report_abandoned, require_agreement
from cp_kernels.peers.differences import CALL

_LIBRARIES = ("diffusers", "torch", "accelerate", "cp_kernels", "contextlib")  # whose frames are not a user's
_REMEDY = (
    "Every rank must call the pipeline, with the same arguments. For a call on one rank, use cp_kernels.unsharded(pipe)"
)


class _Step(IntEnum):
    AUTOENCODER = 0
    MODEL = 1
    INTERRUPT = 2
    END = 3


class PipelineCall:
    def __init__(self, pipeline: Any, parallelism: Parallelism, halves: Mapping[nn.Module, Halves]) -> None:
        """`parallelism` is its first denoiser's, on whose mesh the ranks meet."""
        self.pipeline, self._parallelism, self._halves = pipeline, parallelism, halves
        self._grid = parallelism.layer_grid
        self._classes = {kind.__name__ for kind in type(pipeline).__mro__}
        self._guided: list[Guidance] = []
        self._frame: FrameType | None = None

    def run(self, call: Callable[[], Any]) -> Any:
        """Return `call()`, the stock call. If it raises on one rank, it does on all."""
        self._frame = sys._getframe()
        try:
            with Patches() as patches:
                self._place(patches)
                output = call()
                self._meet(_Step.END)
            return output
        except BaseException as error:
            report_abandoned(self._grid, error)
            for guidance in self._guided:
                guidance.abandon()
            raise
        finally:
            self._frame = None

    def is_interrupted(self, here: bool) -> bool:
        """Return what the pipeline's loop reads as `interrupt`: whether any rank has asked to stop."""
        return here if self._own_frames() is None else any(self._meet(_Step.INTERRUPT, bool(here)))

    def _place(self, patches: Patches) -> None:
        for component, model in components.denoisers(self.pipeline).items():
            if (parallelism := parallelism_of(model)) is not None and parallelism.connect():
                guidance = None
                if (halves := self._halves.get(model)) is not None:
                    self._guided.append(guidance := Guidance(self.pipeline, component, parallelism, halves))
                compat.around_whole_call(component, patches, partial(self._denoise, parallelism, guidance))
        for component in components.controlnets(self.pipeline):
            compat.around_whole_call(component, patches, partial(self._denoise, None, None))
        for model in components.autoencoders(self.pipeline):
            parallelism = parallelism_of(model)  # the denoiser may have been given a smaller mesh since
            if parallelism is not None and parallelism.needs_invitation and parallelism.grid.world == self._grid.world:
                for name in filter(partial(hasattr, model), autoencoder.METHODS):
                    patches.wrap(model, name, partial(self._code, model, parallelism))

    def _denoise(
        self, parallelism: Parallelism | None, guidance: Guidance | None, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        frames = self._own_frames()
        if frames is None or not (parallelism is None or parallelism.active):
            if guidance is not None and parallelism is not None and parallelism.active:
                guidance.warn("its model is called from a function that is not the pipeline's")
            return run(*args, **kwargs)
        if guidance is None or not guidance.awaits_second_pass:
            self._meet(_Step.MODEL)
        return run(*args, **kwargs) if guidance is None else guidance.call(run, _variables(frames), args, kwargs)

    def _code(self, model: nn.Module, parallelism: Parallelism, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `encode` or `decode`, which are split if all ranks are about to make the same call."""
        if self._own_frames() is None or parallelism.transient.unsharded or parallelism.active:
            return method(*args, **kwargs)
        hooked = list(foreign.with_foreign_hooks(model))  # one rank's own hook could not read a sharded tensor
        own = digest((Summary(autoencoder.inputs_of(model, args, kwargs), {}).digests, hooked))
        if self._meet(_Step.AUTOENCODER, own) != [own] * self._grid.world:
            return method(*args, **kwargs)
        with Patches() as patches:
            patches.set(THREAD.running, "invited", parallelism)
            return method(*args, **kwargs)

    def _meet(self, step: _Step, value: int = 0) -> list[int]:
        """Return the `value` of each rank that has come to this step. Others wait while some use an autoencoder."""
        for guidance in self._guided:
            guidance.settle()
        while True:
            by_rank = require_agreement(self._grid, {CALL: "a pipeline's call"}, _REMEDY, (step, value))
            steps = {_Step(each) for each, _ in by_rank}
            if len(steps) == 1 or step is _Step.AUTOENCODER:
                return [each for at, each in by_rank if at == step]
            if _Step.AUTOENCODER not in steps:
                raise refusal(self._grid, f"the ranks disagree on the pipeline's number of steps. {_REMEDY}")

    def _own_frames(self) -> list[FrameType] | None:
        """Return the stack, innermost first, down to the pipeline's `__call__`; or None if a user's function is on it.

        What wraps that `__call__`, such as a decorator, does not count.
        """
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if self._frame not in stack or not self._parallelism.active:  # another thread, or a call inside `unsharded`
            return None
        for depth, frame in enumerate(stack[: stack.index(self._frame)], 1):
            is_method = not self._classes.isdisjoint(frame.f_code.co_qualname.split("."))
            if is_method and frame.f_code.co_name == "__call__":
                return stack[:depth]
            if not is_method and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                break
        return None


def _variables(frames: list[FrameType]) -> dict[str, Any]:
    """Return the pipeline's variables that tell of guidance. diffusers' callbacks read them by these names too."""
    calls = [frame.f_locals for frame in reversed(frames) if frame.f_code.co_name == "__call__"]
    return {name: each[name] for each in calls for name in (*FLAGS, "latents") if name in each}
