"""The cases that every block kernel is held to, and the only ones that it may refuse."""

from unittest import mock

import pytest

from tests import cases
from tests.cases import Case, check_case, whole_inputs

# Larger than a GPU kernel's tile, and no multiple of one.
LARGE = [
    Case(length=421, head_dim=64, layout="balanced", causal=True, kv_heads=2),
    Case(length=300, kv_length=517, head_dim=128, key_mask="left_padding", strides="fused", batch=3),
    Case(length=421, head_dim=64, causal=True, key_mask="left_padding", strides="heads_first"),
    Case(length=640, head_dim=128, batch=1, heads=8, kv_heads=2, strides="fused", causal=True, layout="balanced"),
    Case(length=333, head_dim=72, value_dim=40, window=(100, 30), key_mask="bool"),
    Case(length=333, head_dim=192, value_dim=128, causal=True, cu_seqlens=(0, 7, 200, 333)),
    Case(length=270, head_dim=256, heads=2, bias=(False, True)),
]
FLASH_ONLY_SOFTCAP = [Case(softcap=1.5, key_mask="bool"), Case(softcap=1.5, window=(3, 4))]
CONTRACT = [case for case in cases.ALL if case not in cases.DTYPES] + cases.DROPOUT[:1]
# 64 keys past a multiple of 128, where cuDNN's backward gave NaN in real training.
HALF_TILES = [
    Case(length=keys, head_dim=64, batch=1, heads=2, causal=causal, key_mask=key_mask)
    for keys in (704, 2112)
    for causal in (False, True)
    for key_mask in (None, "bool")
]


def low_logits():
    """A context in which every case has logits near -120, so that exp(-lse) overflows fp32."""

    def inputs(case):
        (query, key, *others), options = whole_inputs(case)
        query[..., 0], key[..., 0] = 4 * case.head_dim**0.5, -30
        return [query, key, *others], options

    return mock.patch.object(cases, "whole_inputs", inputs)


def must_refuse(case, has_softcap):
    if case.batch == 0:
        return False
    if case.dropout and case.block in ("cudnn", "flash"):
        return True
    if case.block == "flash":
        masked_under_softcap = case.softcap and case.key_mask and (case.causal or case.window or case.mask)
        unfit_mask = case.key_mask not in (None, "bool", "left_padding", "right_padding")
        if case.bias or unfit_mask or masked_under_softcap:
            return True
    return bool(case.softcap) and not has_softcap


def check_or_refused(case, mesh, has_softcap):
    if must_refuse(case, has_softcap):
        with pytest.raises(ValueError, match=f'block="{case.block}" cannot take this call.*use block='):
            check_case(case, mesh)
    else:
        check_case(case, mesh)
