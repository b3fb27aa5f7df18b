"""Draws docs/architecture.md's ring from a real plan: `python -m bench.ring_picture docs/plots/ring.png`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from cp_kernels.plan.balance import zigzag
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.schedule import Schedule, Step
from cp_kernels.plan.stages import Staging, stages

_RANKS, _RANK, _CHUNK = 8, 3, 32
_LENGTH = 2 * _RANKS * _CHUNK
_LAYOUT = zigzag((0, _LENGTH), _RANKS)
_PLAN = RingPlan(_LAYOUT, _LAYOUT, Visibility(right=0), _RANK)
_STAGED = Staging((3, 4), depth=2)
# Times are in units of a forward block of one peer, and are only illustrative.
_PEER_PAIRS, _PEER_KEYS = 2 * _CHUNK**2, 2 * _CHUNK
_SENDING, _BACKWARD = 0.3, 2.5
_COLOURS = {0: "#f2c14e", 1: "#9ecae1", 3: "#6baed6", 4: "#74c476"}  # by a step's number of peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplot_mosaic("MR;MF;MB", width_ratios=(1, 1.7))
    _draw_matrix(panels["M"], _PLAN.schedule(_STAGED))
    _draw_timeline(panels["R"], 'schedule="ring", forward', Staging.ring(_RANKS), backward=False)
    _draw_timeline(panels["F"], 'schedule="staged", forward', _STAGED, backward=False)
    _draw_timeline(panels["B"], 'schedule="staged", backward', _STAGED, backward=True)
    figure.savefig(parser.parse_args().file, dpi=100, metadata={"Software": None})


def _draw_matrix(axes: Any, schedule: Schedule) -> None:
    """The causal mask, with this rank's pairs in the colour of the step that computes them."""
    causal = np.tril(np.ones((_LENGTH, _LENGTH), dtype=int))
    shades = causal.copy()
    for index, step in enumerate(schedule.steps):
        for rows in _LAYOUT[_RANK]:
            for columns in step.positions:
                shades[slice(*rows), slice(*columns)] = causal[slice(*rows), slice(*columns)] * (2 + index)
    colours = ListedColormap(["white", "#e8e8e8", *(_COLOURS[step.width] for step in schedule.steps)])
    axes.imshow(shades, cmap=colours, interpolation="nearest")
    middles, owners = np.arange(_CHUNK // 2, _LENGTH, _CHUNK), [*range(_RANKS), *reversed(range(_RANKS))]
    axes.set(xticks=middles, xticklabels=owners, yticks=middles, yticklabels=owners)
    axes.set(xlabel="keys, by the rank that holds them", ylabel="queries, by the rank that holds them")
    axes.set_title(f"Rank {_RANK} of {_RANKS}: causal mask, zigzag layout", fontsize=10, loc="left")
    axes.tick_params(length=0, labelsize=9)


def _draw_timeline(axes: Any, title: str, staging: Staging, backward: bool) -> None:
    schedule = _PLAN.schedule(staging, backward)
    remote = [step for step in schedule.steps if step.width]
    clock = link = 0.0
    for stage in stages(staging, backward)[0]:
        for batch in stage.batches:
            for name, round_index in zip(("K/V", "dK/dV"), batch, strict=True):
                if round_index is not None:
                    step, link = remote[round_index], max(link, clock)
                    link += _bar(axes, 0, link, _SENDING * max(step.keys, step.sent_keys) / _PEER_KEYS, step, name)
        step = schedule.steps[stage.step]
        work = sum(block.pairs for block in step.blocks) / _PEER_PAIRS * (_BACKWARD if backward else 1)
        name = f"{step.width} peer{'s' * (step.width > 1)}" if step.width else "own" if backward else "own keys"
        clock += _bar(axes, 1, clock, work, step, name)
    axes.set(xlim=(0, clock), xticks=[], yticks=[0, 1], yticklabels=["network", "compute"])
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_xlabel("time" if backward else "")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=9)


def _bar(axes: Any, lane: int, start: float, length: float, step: Step, name: str) -> float:
    bar = axes.barh(lane, length, left=start, height=0.85, color=_COLOURS[step.width], edgecolor="white")
    axes.bar_label(bar, [name], label_type="center", fontsize=8, rotation=0 if lane else 90)
    return length


if __name__ == "__main__":
    main()
