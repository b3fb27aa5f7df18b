"""Weights that differ between the ranks where torch's version counter, or a plain read, would not show it."""

import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload, disk_offload
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import cp_kernels
from cp_kernels.model import samples, stored
from tests.diffusers_models import zoo
from tests.drift import run_cases
from tests.ecosystem import load, needs_ecosystem
from tests.transformers_models.zoo import assert_close, build, build_pair, tokens

CPU = torch.device("cpu")


def _writes_that_torch_does_not_count():
    rank, (model, reference) = dist.get_rank(), build_pair()
    model(tokens())
    for write in (
        lambda each, rank: each.lm_head.weight.data.mul_(1 + rank),
        lambda each, rank: setattr(each.model.norm.weight, "data", each.model.norm.weight + rank),
        lambda each, rank: nn.init.normal_(each.model.norm.weight, generator=torch.Generator().manual_seed(rank)),
    ):
        write(model, rank)
        write(reference, 0)
        with pytest.warns(UserWarning, match="weights differ"):
            assert_close(model(tokens()).logits, reference(tokens()).logits)

    with mock.patch.object(samples, "_PARAMETERS", 4), torch.no_grad():  # as for a large model
        for parameter in model.parameters() if rank else ():
            parameter.data.mul_(2)
        with pytest.warns(UserWarning, match="weights differ"):
            assert_close(model(tokens()).logits, reference(tokens()).logits)


def _assert_compared(make, prepare, call, changed):
    for is_same in (True, False):
        model, reference = make().eval(), make().eval()
        model.get_parameter(changed).data[3, 5] += 0.0 if is_same else 0.5 * dist.get_rank()
        model, reference = cp_kernels.parallelize(prepare(model, f"{is_same}")), prepare(reference, "reference")
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("error", message=".*weights differ")
            for _ in range(2):
                if is_same:
                    assert_close(call(model), call(reference))
                else:
                    with pytest.raises(ValueError, match=rf"weights differ \({changed[:-7]}.*quantized or offloaded"):
                        call(model)


_assert_llama_compared = partial(
    _assert_compared, build, call=lambda model: model(tokens()).logits, changed="model.layers.1.mlp.up_proj.weight"
)


class Packed(nn.Parameter):
    """As bitsandbytes' and GGUF's weights, it holds its own memory."""


def _as_subclass(model, _):
    model.model.layers[1].mlp.up_proj.weight.__class__ = Packed
    return model


def _offloaded_and_quantized(folder):
    def own(name):
        return str(folder / f"{name} {dist.get_rank()}")

    def groups_to_disk(model, name):
        with mock.patch.object(torch.accelerator, "current_accelerator", lambda: CPU):  # diffusers 0.38 needs one
            model.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=own(f"groups {name}"))
        return model

    _assert_llama_compared(lambda model, _: cpu_offload(model, CPU) if dist.get_rank() else model)
    _assert_llama_compared(lambda model, name: disk_offload(model, own(name), CPU, preload_module_classes=["LlamaMLP"]))
    _assert_llama_compared(_as_subclass)
    _assert_llama_compared(lambda model, _: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.float16))
    make, inputs = partial(zoo.build, zoo.QWEN, num_layers=1), zoo.inputs_for(zoo.QWEN)
    _assert_compared(make, groups_to_disk, lambda model: model(**inputs)[0], "transformer_blocks.0.attn.to_q.weight")


def test_they_become_the_first_ranks_or_are_refused(tmp_path):
    run_cases(2, _writes_that_torch_does_not_count, partial(_offloaded_and_quantized, tmp_path))


def test_every_kind_of_tensor_is_read():
    x = torch.arange(6.0).view(2, 3)
    kinds = TwoTensor(x, 2 * x), x.to_sparse(), torch.quantize_per_tensor(x, 1.0, 0, torch.qint8), x.to("meta")
    torch.testing.assert_close(stored.plain_parts(kinds), [x, 2 * x, x, x])


def _quantized_by_torchao():
    ao = load("torchao.quantization")
    _assert_llama_compared(lambda model, _: (ao.quantize_(model, ao.Int8WeightOnlyConfig()), model)[1])


@pytest.mark.extended
@needs_ecosystem
def test_weights_that_torchao_has_quantized():
    run_cases(2, _quantized_by_torchao)
