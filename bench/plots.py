"""One picture for each table."""

import math
import textwrap
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.results import SPREAD, Report, Row, Table, number

_OURS = ("cp_kernels", "ops=", "block=", "Sharding.balanced", "ring ", "Ulysses ")
_LIMITS = ("copy", "floor")


def draw(report: Report, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for table in report.tables:
        if rows := [row for row in table.rows if math.isfinite(row.values.get(table.plotted, math.nan))]:
            figure = Figure(layout="constrained")
            axes = figure.subplots()
            (_lines if table.against else _bars)(axes, table, rows)
            axes.spines[["top", "right"]].set_visible(False)
            figure.suptitle(textwrap.fill(table.title, 85), fontsize=11)
            if not table.against:  # a prediction is of no machine
                figure.supxlabel(_hardware(report, table), fontsize=8, color="gray")
            paths.append(folder / f"{table.name}.png")
            figure.savefig(paths[-1], dpi=110)
    return paths


def _hardware(report: Report, table: Table) -> str:
    on_gpu = "GPU" in report.machine and "CPU ranks" not in table.title
    return f"{report.machine['GPU' if on_gpu else 'CPU']}; torch {report.machine['torch']}"


def _bars(axes: Any, table: Table, rows: list[Row]) -> None:
    """Draw a bar for each row, under its case's heading. A whisker is as long as the interquartile range."""
    labels: list[str] = []
    headings = []
    for previous, row in zip([None, *rows], rows, strict=False):
        if previous is None or row.case != previous.case:
            headings.append(len(labels))
            labels.append(row.case)
        value = row.values[table.plotted]
        whisker = abs(value) * row.values[SPREAD] / 200 if math.isfinite(row.values.get(SPREAD, math.nan)) else None
        bar = axes.barh(len(labels), value, xerr=whisker, color=_colour(row.contender), error_kw={"linewidth": 0.8})
        axes.bar_label(bar, [number(value)], padding=3, fontsize=8)
        labels.append(row.label)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    for index in headings:
        axes.get_yticklabels()[index].set_fontweight("bold")
    axes.tick_params(left=False)
    axes.set(xlabel=table.plotted, ylim=(len(labels) - 0.3, -0.5))
    axes.margins(x=0.08)
    axes.figure.set_size_inches(8, 1.4 + 0.21 * len(labels))


def _colour(contender: str) -> str:
    if contender in _LIMITS:
        return "silver"
    return "tab:blue" if any(word in contender for word in _OURS) else "tab:orange"


def _lines(axes: Any, table: Table, rows: list[Row]) -> None:
    """Draw a line for each case and contender, with the case's colour and the contender's style."""
    styles = dict(zip(dict.fromkeys(row.contender for row in rows), cycle(("-o", "--x")), strict=False))
    for index, case in enumerate(dict.fromkeys(row.case for row in rows)):
        for contender, style in styles.items():
            points = [row.values for row in rows if (row.case, row.contender) == (case, contender)]
            x, y = ([point[column] for point in points] for column in (table.against, table.plotted))
            axes.plot(x, y, style, color=f"C{index}", label=f"{case}, {contender}")
    ticks = sorted({row.values[table.against] for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(number, ticks))
    axes.set(xlabel=table.against, ylabel=table.plotted, ylim=(0, None))
    axes.legend(fontsize=9, frameon=False)
    axes.figure.set_size_inches(8, 4.5)
