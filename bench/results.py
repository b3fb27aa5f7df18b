"""Results as plain data, and their three forms: JSON, a table in the terminal, and Markdown."""

import json
import math
import re
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, cast, get_args, get_origin, get_type_hints

import rich.box
import rich.table
from rich.console import Group
from rich.text import Text

from cp_kernels.diagnostics.timing import FAILED, UNAVAILABLE, WRONG

__all__ = ["FAILED", "SPREAD", "TIME", "UNAVAILABLE", "WRONG", "Report", "Row", "Table", "number"]

TIME, SPREAD = "ms", "spread %"  # the median, and the interquartile range over it


@dataclass
class Row:
    case: str
    contender: str
    values: dict[str, float] = field(default_factory=dict)
    status: str = ""  # or FAILED; UNAVAILABLE; or WRONG, for another library's result, which is no failure of ours
    reason: str = ""

    @property
    def label(self) -> str:
        return f"{self.contender}: {self.status.upper()}" if self.status else self.contender


@dataclass
class Table:
    name: str  # also its plot's file name
    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    plotted: str = ""  # the column to plot, as a bar for each row
    against: str = ""  # or as a line for each contender, against this column

    @property
    def columns(self) -> list[str]:
        fullest_first = sorted(self.rows, key=lambda row: -len(row.values))
        return list(dict.fromkeys(column for row in fullest_first for column in row.values))

    def cells(self) -> list[list[str]]:
        """Return the header, then each row that ran or failed."""
        lines = [["case", "contender", *self.columns]]
        for row in self.rows:
            if row.status != UNAVAILABLE:
                values = [number(row.values[column]) if column in row.values else "" for column in self.columns]
                lines.append([row.case, row.label, *values])
        return lines

    def footnotes(self) -> list[str]:
        """Return the notes, then each reason once, with the cases that it applies to."""
        cases: dict[tuple[str, str, str], list[str]] = {}
        for row in self.rows:
            if row.status:
                cases.setdefault((row.contender, row.status, row.reason), []).append(row.case)
        notes = list(self.notes)
        for (contender, status, reason), where in cases.items():
            everywhere = len(where) == sum(row.contender == contender for row in self.rows)
            notes.append(f"{contender}: {status}{'' if everywhere else ' for ' + '; '.join(where)}: {reason}")
        return notes

    def markdown(self) -> str:
        header, *body = self.cells()
        lines = [header, ["---", "---", *["---:"] * len(self.columns)], *body]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"### {self.title}\n\n{grid}\n\n" + "".join(f"- {note}\n" for note in self.footnotes())

    def __rich__(self) -> Group:
        header, *body = self.cells()
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, column in enumerate(header):
            table.add_column(column, justify="right" if index > 1 else "left", overflow="fold")
        for previous, line in zip([header, *body], body, strict=False):
            table.add_row("" if line[0] == previous[0] else line[0], *line[1:])
        notes = [Text(note, style="dim") for note in self.footnotes()]
        return Group(Text(f"\n{self.title}", style="bold"), table, *notes)


@dataclass
class Report:
    command: str
    machine: dict[str, str]
    tables: list[Table] = field(default_factory=list)

    @property
    def failures(self) -> list[Row]:
        return [row for table in self.tables for row in table.rows if row.status == FAILED]

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(asdict(self), indent=indent)

    def to_markdown_data(self) -> str:
        return f"<details><summary>Data</summary>\n\n```json bench\n{self.to_json()}\n```\n\n</details>\n"

    @staticmethod
    def load(path: Path) -> "Report":
        """Read `to_json`'s text, or Markdown that holds `to_markdown_data`'s. Raise ValueError with any fault."""
        text = path.read_bytes()
        embedded = re.search(rb"^```json bench\s+(.*)$", text, re.MULTILINE)
        return Report.from_json(embedded[1] if embedded else text)

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is cut short, or is not JSON or a GPU report ({error})") from None
        if not isinstance(data, dict) or "tables" not in data:
            raise ValueError("it is neither saved by --json nor a GPU report")
        report: Report = _read(Report, data, "")
        return report


def _read(kind: Any, value: Any, place: str) -> Any:
    """Return a value of JSON as the annotated type `kind`. Raise ValueError, naming its `place`, if it is not one."""
    if is_dataclass(kind) and isinstance(value, dict):
        hints, given = get_type_hints(kind), {}
        for each in fields(kind):
            inside = f"{place}.{each.name}".lstrip(".")
            if value.get(each.name) is not None:
                given[each.name] = _read(hints[each.name], value[each.name], inside)
            elif each.default is MISSING and each.default_factory is MISSING:
                raise ValueError(f"{inside} is missing")
        return cast(Any, kind)(**given)
    if get_origin(kind) is list and isinstance(value, list):
        return [_read(get_args(kind)[0], entry, f"{place}[{index}]") for index, entry in enumerate(value)]
    if get_origin(kind) is dict and isinstance(value, dict):
        return {key: _read(get_args(kind)[1], entry, f'{place}["{key}"]') for key, entry in value.items()}
    if kind is float and value is None:  # as most tools write a NaN
        return math.nan
    if type(value) in ((int, float) if kind is float else (kind,)):
        return value
    expected = {str: "text", float: "a number, without quotes", list: "a list"}.get(get_origin(kind) or kind)
    raise ValueError(f"{place} is {json.dumps(value)[:60]}; it must be {expected or 'an object'}")


def number(value: float) -> str:
    """Return it with three digits, or with all of those before the point."""
    if isinstance(value, int) or not math.isfinite(value) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    if abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"
