"""The stand-ins' signatures against flash-attn's published packages. test_flash_attn_4.py has the fourth."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.blocks.flash_signatures import RELEASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("release", "requirement", "path"),
    [
        ("flash-attn 2.8.3", "flash-attn==2.8.3.post2", "*/flash_attn/flash_attn_interface.py"),
        ("flash-attn 3 in 2.8.3", "flash-attn==2.8.3.post2", "*/hopper/flash_attn_interface.py"),
    ],
)
def test_signatures_are_the_published_ones(release, requirement, path, tmp_path):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-build-isolation", requirement]
    subprocess.run(download, cwd=tmp_path, env={**os.environ, "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}, check=True)
    (archive,) = tmp_path.iterdir()
    shutil.unpack_archive(archive, tmp_path)
    (source,) = tmp_path.glob(path)
    published = {
        node.name: node.args for node in ast.parse(source.read_text()).body if isinstance(node, ast.FunctionDef)
    }
    for function, expected in RELEASES[release][1].items():
        names = [argument.arg for argument in published[function].args]
        names.insert(len(names) - len(published[function].defaults), "|")
        assert names == expected.split()
