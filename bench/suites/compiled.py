"""The blocks of `models` under `torch.compile`, beside the same blocks eager."""

from collections.abc import Iterator

from bench.results import Table
from bench.settings import Settings
from bench.suites import models


def run(settings: Settings) -> Iterator[Table]:
    yield from models.run(settings, compiled=True)
