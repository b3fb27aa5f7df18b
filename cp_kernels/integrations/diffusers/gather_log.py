"""Telling the user where a repeated block needed a whole tensor, which costs a gather in every layer."""

import logging
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from cp_kernels.integrations.diffusers.automatic import is_attention
from cp_kernels.model import compat
from cp_kernels.model.state import Parallelism
from cp_kernels.patches import Ref

_LOGGER = logging.getLogger("cp_kernels")
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])  # their lines are not the model's


def repeated_blocks(model: nn.Module) -> set[nn.Module]:
    lists = (module for module in model.modules() if isinstance(module, (nn.ModuleList, nn.Sequential)))
    return {block for blocks in lists for block in blocks.children() if any(map(is_attention, block.modules()))}


@dataclass(eq=False)
class GatherLog:
    """It reads the stack, which is slow but rare. Hooks on the blocks would cost time in every call."""

    parallelism: Parallelism
    blocks: list[Ref[nn.Module]] = field(default_factory=list)

    def __call__(self, op: str) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if {block() for block in self.blocks}.isdisjoint(filter(None, map(compat.called_module, frames))):
            return
        source = next(filter(_is_the_models, frames))
        place = f"{op} at {source.f_code.co_filename}:{source.f_lineno}"
        if place not in self.parallelism.gathers and self.parallelism.grid.rank == 0:
            _LOGGER.warning("%s gathers the whole sequence inside a repeated block; that is exact, but slow", place)
        self.parallelism.gathers[place] += 1


def _is_the_models(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name != "__torch_function__" and not any(map(Path(code.co_filename).is_relative_to, _LIBRARIES))
