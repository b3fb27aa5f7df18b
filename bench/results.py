"""Results as plain data, and their three forms: JSON, a table in the terminal, and Markdown."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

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
        """The header, then each row that ran or failed."""
        lines = [["case", "contender", *self.columns]]
        for row in self.rows:
            if row.status != UNAVAILABLE:
                values = [number(row.values[column]) if column in row.values else "" for column in self.columns]
                lines.append([row.case, row.label, *values])
        return lines

    def footnotes(self) -> list[str]:
        """The notes, then each reason once, with the cases that it applies to."""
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
        """From `to_json`'s text, or from Markdown that holds `to_markdown_data`'s."""
        text = path.read_text()
        embedded = re.search(r"^```json bench\n(.*)$", text, re.MULTILINE)
        return Report.from_json(embedded[1] if embedded else text)

    @staticmethod
    def from_json(text: str) -> "Report":
        data = json.loads(text)
        tables = [Table(**{**table, "rows": [Row(**row) for row in table["rows"]]}) for table in data["tables"]]
        return Report(data["command"], data["machine"], tables)


def number(value: float) -> str:
    """Three digits, or all of those before the point."""
    if isinstance(value, int) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    if abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"
