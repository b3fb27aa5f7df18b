"""Running one script on a parallelized model and on its stock twin."""

import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import cp_kernels
from cp_kernels.runtime import attention_op
from tests.diffusers_models.compare import assert_same, gradients_of, loss_of


def floats_in(output):
    return [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def step(model, *args, **kwargs):
    """The outputs and the parameters' gradients."""
    model.zero_grad()
    outputs = floats_in(model(*args, **kwargs))
    loss_of(outputs).backward()
    return {f"output {index}": x.detach().clone() for index, x in enumerate(outputs)} | gradients_of(model)


def assert_same_script(build, script, change=lambda model: None, **options):
    """`script(model)` returns tensors by name. `change(model)` comes before `parallelize` once, and once after it."""
    options = options or {"ring": torch.distributed.get_world_size()}
    stock, early, late = (build() for _ in range(3))
    cp_kernels.parallelize(late, **options)
    for model in (stock, early, late):
        torch.manual_seed(4)
        change(model)
    cp_kernels.parallelize(early, **options)
    torch.manual_seed(5)
    right = script(stock)
    for model in (early, late):
        torch.manual_seed(5)
        assert_same(script(model), right)
    return late


def assert_exact_and_split(stock, *args, parallel=None, most=0.4, **kwargs):
    """Outputs and gradients, and this rank's share of the matrix work."""
    model = cp_kernels.parallelize(copy.deepcopy(stock), **parallel or {})
    assert_same(step(model, *args, **kwargs), step(stock, *args, **kwargs))
    share = matrix_work(model, *args, **kwargs) / matrix_work(stock, *args, **kwargs)
    assert 0.5 / torch.distributed.get_world_size() < share <= most, f"{type(stock).__name__} does {share:.2f}"
    return model


def _attention_flops(query, key, value, *_, **__):
    return 2 * query[0] * query[1] * query[2] * key[2] * (query[3] + value[3])


def matrix_work(model, *args, **kwargs):
    """The FLOPs of one forward's matrix products and attention. A rank's queries count against all keys."""
    ours, run = [], attention_op.run

    def counted(spec, *rest):
        query, key, value = (x.transpose(1, 2).shape for x in (spec.inputs.query, spec.inputs.key, spec.inputs.value))
        if (layout := spec.placement.key_layout) is not None:
            key = (0, 0, int((layout[:, 2] - layout[:, 1]).sum()))
        ours.append(_attention_flops(query, key, value))
        return run(spec, *rest)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with (
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        mock.patch.object(attention_op, "run", counted),
    ):
        model(*args, **kwargs)
    by_op = counter.get_flop_counts()["Global"]
    return sum(ours) + sum(flops for op, flops in by_op.items() if op is not torch.ops.aten.convolution)
