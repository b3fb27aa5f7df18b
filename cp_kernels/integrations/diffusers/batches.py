"""Cutting a denoiser's batch in two."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_TABLES = re.compile("rotary|rope|freqs|^(txt|img)_ids$")  # with two dims, a row for each token of any sample


class _Unclear(Exception):
    """An argument may belong to the batch in a way that cannot be told."""


def half_of_batch(inputs: Mapping[str, Any], latents: Tensor, half: int) -> dict[str, Any] | None:
    """Return the arguments, by name, for one half of the batch of `latents`. None unless it is clear for them all."""
    batch = len(latents)

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            if (value.ndim == 2 and _TABLES.search(name)) or value.shape[:1] in ((), (1,)):
                return value
            has_layers_first = value.ndim > 3 and value.shape[1] == batch and value is not latents  # as it may
            if len(value) != batch or has_layers_first:
                raise _Unclear
            return value.chunk(2)[half]
        if type(value) is dict:
            return {key: cut(str(key), part) for key, part in value.items()}
        if type(value) in (list, tuple):
            if len(value) == batch and not _TABLES.search(name) and not all(map(has_batch, value)):
                raise _Unclear  # perhaps one entry for each sample
            return type(value)(cut(name, part) for part in value)
        if not isinstance(value, int | float | str | None):
            raise _Unclear
        return value

    def has_batch(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 2 and len(value) == batch

    try:
        return None if batch % 2 else cut("", dict(inputs))
    except _Unclear:
        return None
