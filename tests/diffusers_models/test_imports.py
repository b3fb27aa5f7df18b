"""Registration with diffusers and transformers, in fresh interpreters."""

import os
import subprocess
import sys

import pytest

from tests.marks import extended

MODELS = "import diffusers.models.modeling_utils"
DISPATCH = "import diffusers.models.attention_dispatch"
OURS = "import cp_kernels"
CHOOSE = "cp_kernels.set_attention_backend('cp_triton')"
CHECK = """
import transformers
assert "cp_triton" in transformers.AttentionInterface() and "cp_triton" in transformers.AttentionMaskInterface()
from diffusers.models import attention_dispatch, modeling_utils
assert modeling_utils.ModelMixin.enable_parallelism.__wrapped__
with attention_dispatch.attention_backend("cp_triton"):
    pass
print(attention_dispatch._AttentionBackendRegistry.get_active_backend()[0].value)
"""


@pytest.mark.parametrize(
    ("lines", "variable", "default"),
    [
        (
            [OURS, "import sys; assert {'diffusers', 'transformers'}.isdisjoint(sys.modules)", MODELS],
            "cp_triton",
            "cp_triton",
        ),
        *extended(
            ([MODELS, DISPATCH, "import transformers.modeling_utils", OURS], "native", "native"),
            (["import diffusers", OURS, CHOOSE, DISPATCH], "native", "cp_triton"),
        ),
    ],
)
def test_either_import_order_and_the_default_backend(lines, variable, default):
    script, environment = "\n".join([*lines, CHECK]), os.environ | {"DIFFUSERS_ATTN_BACKEND": variable}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == default, result.stderr
