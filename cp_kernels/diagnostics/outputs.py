"""Saving results: checking the place before they are measured, and writing without loss of an earlier file."""

import os
import shutil
from pathlib import Path


def why_not_writable(path: Path) -> str | None:
    """Return why `replace_file` would fail, or None. It leaves an existing file as it is, and no new one behind."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
        if not _is_a_stream(path):
            (draft := _draft_of(Path(os.path.realpath(path)))).touch()
            draft.unlink()
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    if not existed:
        path.unlink()
    return None


def replace_file(path: Path, text: str) -> None:
    """Write `text` to `path`. If that raises OSError or is interrupted, an earlier file is left whole."""
    if _is_a_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    draft = _draft_of(target)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only here
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _is_a_stream(path: Path) -> bool:
    """Return whether it is a device or a pipe, such as /dev/stdout."""
    return path.exists() and not path.is_file()


def _draft_of(target: Path) -> Path:
    return target.with_name(f".cp-kernels-{os.getpid()}.draft")
