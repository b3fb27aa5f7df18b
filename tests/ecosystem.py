"""The libraries of requirements-ecosystem.txt, which only a rank that asks for them can import."""

import importlib
import site
import sys
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

FOLDER = Path(sys.prefix, "ecosystem")  # where the Makefile installs them

needs_ecosystem = pytest.mark.skipif(not FOLDER.is_dir(), reason="make test-extended installs these libraries")


def load(name):
    site.addsitedir(FOLDER)
    importlib.invalidate_caches()
    if name != "timm":
        return importlib.import_module(name)
    # timm's models need nothing of torchvision, which must be built for the very torch installed.
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models")
    stand_ins = {f"torchvision{part}": mock.MagicMock(__path__=[]) for part in (*parts, ".models.feature_extraction")}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module(name)
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in]
