"""Checking where results will be saved, before they are measured."""

import os
from pathlib import Path


def why_not_writable(path: Path) -> str | None:
    """It leaves an existing file as it is, and no new one behind."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    if not existed:
        path.unlink()
    return None
