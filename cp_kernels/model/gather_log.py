"""Telling the user where a repeated block needed a whole tensor, which costs a gather in every layer."""

import logging
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from cp_kernels.model import compat
from cp_kernels.model.blocks import repeated_blocks
from cp_kernels.model.state import Parallelism

_LOGGER = logging.getLogger("cp_kernels")
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])  # their lines are not the model's


@dataclass(eq=False)
class GatherLog:
    """It reads the stack, which is slow but rare. Hooks on the blocks would cost time in every call."""

    parallelism: Parallelism
    blocks: set[int] | None = None  # their ids, once a gather has asked

    def __call__(self, op: str) -> None:
        if self.blocks is None:
            self.blocks = set(map(id, repeated_blocks(self.parallelism.model() or nn.Module())))
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if self.blocks.isdisjoint(map(id, map(compat.called_module, frames))):
            return
        source = next(filter(_is_the_models, frames))
        place = f"{op} at {source.f_code.co_filename}:{source.f_lineno}"
        if place not in self.parallelism.gathers and self.parallelism.grid.rank == 0:
            _LOGGER.warning("%s gathers the whole sequence inside a repeated block; that is exact, but slow", place)
        self.parallelism.gathers[place] += 1


def _is_the_models(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name != "__torch_function__" and not any(map(Path(code.co_filename).is_relative_to, _LIBRARIES))
