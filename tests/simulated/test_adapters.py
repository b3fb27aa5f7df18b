"""Each block kernel's adapter, on one simulated GPU, with the masks and the shapes that it treats apart."""

from unittest import mock

import pytest
import torch

from cp_kernels.blocks import registry
from cp_kernels.blocks.aten import efficient
from cp_kernels.blocks.triton.configs import Variant, choose_configs
from cp_kernels.blocks.triton.kernel import KERNEL as TRITON_KERNEL
from cp_kernels.profile.records import Shape
from tests.simulated.test_attention import (
    CAUSAL,
    CUDNN,
    DENSE,
    DOCUMENTS,
    EFFICIENT,
    FLASH,
    FLASH_3,
    FLASH_4,
    PADDED,
    TRITON,
    WINDOW,
    check_call,
)
from tests.simulator import MODELS, run_on_gpus

pytestmark = pytest.mark.extended

MASKED_DOCUMENTS = DOCUMENTS.but(key_mask="bool", causal=False)
MASKED = [CAUSAL, DOCUMENTS, WINDOW, PADDED, PADDED.but(causal=True), MASKED_DOCUMENTS, DOCUMENTS.but(key_mask="bool")]
ODD = [DENSE.but(head_dim=12, value_dim=20, kv_heads=1), DENSE.but(strides="unaligned"), DENSE.but(sinks=True)]
MLA = CAUSAL.but(head_dim=192, value_dim=128)


def check(block, kernel, *chosen):
    for case in chosen:
        check_call(case.but(block=block), kernel)


def cudnn():
    check("cudnn", CUDNN, *MASKED, *ODD, DENSE.but(length=64), PADDED.but(length=64))


def old_cudnn():
    """Older than torch's build expects, so it has the faults of every release."""
    with mock.patch("torch.backends.cudnn.version", side_effect=[RuntimeError, *[91002] * 100]):
        check("cudnn", CUDNN, DENSE, CAUSAL, DENSE.but(kv_length=2100))


def torchs_flash():
    check("flash", FLASH, *MASKED, *ODD)
    with mock.patch("torch.version.hip", "7.0"):
        check("flash", FLASH, DOCUMENTS.but(ops="torch", kv_heads=1))


def memory_efficient():
    check("native", EFFICIENT, PADDED, *ODD)
    check("native", "aten::_efficient_attention_forward", DOCUMENTS)
    with mock.patch.object(efficient, "_MOST_ELEMENTS", 1024):  # in place of 2^31
        check("native", EFFICIENT, DENSE.but(bias=(False, False)))


def flash_attn_2():
    check("flash", "flash_attn.flash_attn_interface::", CAUSAL, DOCUMENTS)


def flash_attn_3():
    check("flash", FLASH_3, CAUSAL, DOCUMENTS, MLA)


def flash_attn_4():
    check("flash", FLASH_4, CAUSAL, MASKED_DOCUMENTS.but(softcap=2.0), MLA, CAUSAL.but(head_dim=160))


def triton():
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    with (
        mock.patch.object(TRITON_KERNEL, "variant", Variant(split_key_gradients=True)),
        mock.patch("cp_kernels.blocks.triton.passes.choose_configs", wraps=choose_configs) as choose,
    ):
        check("triton", TRITON, WINDOW.but(heads=1, key_mask="bool"))
    assert choose.call_args.args[0] == architecture


def refusals():
    request = registry.request_of(Shape(64, 1, 1, 1, 64, "bfloat16"), torch.device("cuda", 0))
    for change, reason in (
        ({"dtype": torch.float32}, "it does not take torch.float32"),
        ({"huge_grid": True}, "it takes a batch and heads of at most"),
        ({"head_dim": 512}, f"can_use_cudnn_attention declines .* on {MODELS['H100'].name}"),
    ):
        with pytest.raises(ValueError, match=reason):
            registry.choose("cudnn", request._replace(**change))


@pytest.mark.parametrize(
    ("function", "model", "machine"),
    [
        (cudnn, "H100", {}),
        (old_cudnn, "A100", {}),
        (torchs_flash, "A100", {}),
        (memory_efficient, "A100", {}),
        (flash_attn_2, "A100", {"packages": ["flash-attn 2.8.3"]}),
        (flash_attn_3, "H100", {"packages": ["flash-attn 3 in 2.8.3"]}),
        (flash_attn_4, "B200", {"packages": ["flash-attn 4.0.0b43"]}),
        (triton, "A100", {}),
        (triton, "B200", {}),
        (refusals, "H100", {}),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_an_adapter(function, model, machine):
    run_on_gpus(model, 1, function, **machine)
