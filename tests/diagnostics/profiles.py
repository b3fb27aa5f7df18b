"""Profiles of this machine, as if it had been tuned."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from cp_kernels.profile import active, file
from cp_kernels.profile.records import BlockTime, Link, Machine, MeshTime, Profile, Rates, Shape

CPU = torch.device("cpu")
SHAPE = Shape(tokens=32, batch=2, heads=4, kv_heads=4, head_dim=16, dtype="float32")
PLAIN, FLASH = "native (plain torch)", "native (CPU flash)"


def made(ranks=1, blocks=(PLAIN, FLASH), meshes=(), devices=None, **fields):
    """By default it prefers the kernel that `auto` would not."""
    profile = Profile(
        Machine(devices or (active.device_name(CPU),), "gloo", ranks, ranks),
        SHAPE,
        Rates(3e9, 5e9),
        (Link("ring", False, 7e9, 1e-5), Link("ulysses", False, 9e9, 2e-5)),
        tuple(BlockTime(name, 1.0) for name in blocks),
        tuple(MeshTime(*mesh, 1.0) for mesh in meshes),
    )
    return replace(profile, **fields)


@contextmanager
def in_environment(profile):
    """A profile, or a file's text, under a new path. None is no profile."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        path.write_text(file.dumps(profile, {}) if isinstance(profile, Profile) else profile or "")
        with mock.patch.dict(os.environ, CP_KERNELS_PROFILE="" if profile is None else str(path)):
            yield path
