"""Wording how the ranks' facts differ."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

CALL = "the call"  # the fact that says what a rank is doing. If that differs, the others cannot be compared.

Report = dict[str, str | list[str]]

_SHORT = 8  # entries of a list that are shown whole
_WIDTH = 120


class Listed:
    """A fact that may be long. Keep it, and comparing it again costs no more than a short one."""

    def __init__(self, entries: Sequence[object]) -> None:
        self.entries = entries
        self.digest = int.from_bytes(hashlib.blake2b(repr(entries).encode(), digest_size=8).digest())

    def __repr__(self) -> str:
        return hex(self.digest)


def report_of(facts: Mapping[str, object]) -> Report:
    report: Report = {}
    for name, fact in facts.items():
        if isinstance(fact, Listed) or (isinstance(fact, (list, tuple)) and len(fact) > _SHORT):
            report[name] = [repr(entry) for entry in (fact.entries if isinstance(fact, Listed) else fact)]
        else:
            report[name] = str(fact) if name == CALL else repr(fact)
    return report


def describe(reports: Sequence[Report]) -> str:
    """Each fact that differs, with its values and who holds them."""
    if len({str(report.get(CALL)) for report in reports}) > 1:
        return f"{CALL} ({by_holder(str(report.get(CALL, 'a check of their inputs')) for report in reports)})"
    found = []
    for name in dict.fromkeys(name for report in reports for name in report):
        values = [report.get(name, "absent") for report in reports]
        if any(value != values[0] for value in values):
            found.append(f"{name} ({_difference(values)})")
    return " and ".join(found)


def by_holder(values: Iterable[str]) -> str:
    holders: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)
    return ", ".join(f"{value[:_WIDTH]} on ranks {ranks}" for value, ranks in holders.items())


def _difference(values: Sequence[str | list[str]]) -> str:
    lists = [value for value in values if isinstance(value, list)]
    texts = [value if isinstance(value, str) else f"[{', '.join(value)}]" for value in values]
    if len(lists) < len(values) or max(map(len, texts)) <= _WIDTH // 2:
        return by_holder(texts)
    columns = enumerate(zip_longest(*lists, fillvalue="its end"))
    index, entries = next((index, entries) for index, entries in columns if len(set(entries)) > 1)
    return f"first at index {index}: {by_holder(entries)}"
