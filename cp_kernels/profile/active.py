"""The profile that `CP_KERNELS_PROFILE` names. A process reads a file once, so tuning again disturbs no running job."""

import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

import torch

from cp_kernels.profile import file
from cp_kernels.profile.records import Profile

VARIABLE = "CP_KERNELS_PROFILE"
REMEDY = f"Give every rank the same file in {VARIABLE}, or none."

overrides: list[Profile | None] = []  # those of `using`, innermost last


def named() -> Profile | None:
    """Whatever hardware it is from. Raises ValueError if it is broken."""
    if overrides:
        return overrides[-1]
    value = os.environ.get(VARIABLE)
    return _load(value) if value else None


def on(device: torch.device) -> Profile | None:
    """None, with a warning, if it is from other hardware."""
    profile = named()
    return profile if profile is not None and _is_from(profile, device) else None


def fact() -> str | None:
    """What the ranks compare. It never raises, so a rank whose copy is broken takes part, and all learn of it."""
    try:
        profile = named()
    except ValueError as error:
        return f"{os.environ[VARIABLE]}, which is unusable: {error.__cause__}"
    return None if profile is None else profile.digest


@contextmanager
def using(profile: Profile | None) -> Iterator[None]:
    """In place of the variable."""
    overrides.append(profile)
    try:
        yield
    finally:
        overrides.pop()


def device_name(device: torch.device) -> str:
    return " ".join((torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()).split())


@cache
def _load(value: str) -> Profile | None:
    if not (path := value.strip()):
        return None
    try:
        return file.load(Path(os.path.expanduser(path)))
    except ValueError as error:
        raise ValueError(
            f"{VARIABLE} names {path}, which is not a usable profile: {error}. "
            "Write it again with `cp-kernels tune`, or unset the variable"
        ) from error


@lru_cache(maxsize=64)
def _is_from(profile: Profile, device: torch.device) -> bool:
    name, measured = device_name(device), profile.machine.devices
    if name.lower() in map(str.lower, measured):
        return True
    warnings.warn(
        f"{VARIABLE} names {os.environ.get(VARIABLE)}, a profile from other hardware ({', '.join(measured)}), so it "
        f"is ignored on {device} ({name}). Run `cp-kernels tune` on this machine.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
