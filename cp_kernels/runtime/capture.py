"""The op for inference that Inductor may put in a CUDA graph. It takes no CPU tensor.

Inductor leaves an op with CPU tensors out of a graph, since a replay would not read them again. So this op takes a
layout as the few numbers that built it, which `contiguous`, `balanced`, `zigzag` and `cat` have unless they were given
documents or a mask.
"""

from typing import Any

from torch import Tensor

from cp_kernels.ops.constants import outside_graph_pools
from cp_kernels.runtime import call, layouts
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.programs import program_of
from cp_kernels.runtime.spec import SCHEMA, Spec, flatten, unflatten


def suits_a_graph(spec: Spec) -> bool:
    """Whether this is inference on a GPU in which only the layouts are CPU tensors, whose values no replay reads."""
    inputs, mask, *_ = spec
    if not inputs.query.is_cuda or spec.training or (inputs.key_mask is not None and inputs.key_mask.is_cpu):
        return False
    return mask.documents is None and mask.program is None and spec.drawn_seed is None and spec.key_states is None


def run(spec: Spec, query_parts: layouts.Parts, key_parts: layouts.Parts) -> tuple[Tensor, Tensor]:
    """As `attention_op.run` in compiled code. The layouts go in as numbers, and Inductor captures a graph for each."""
    placement = spec.placement._replace(query_layout=None, key_layout=None)
    return _OP(list(query_parts), list(key_parts), *flatten(spec._replace(placement=placement)))


def _kernel(query_parts: list[int], key_parts: list[int], *arguments: Any) -> tuple[Tensor, Tensor]:
    spec = unflatten(arguments)
    queries, keys = (
        layouts.from_parts(tuple(parts), *spec.placement.place[:2]) if parts else None
        for parts in (query_parts, key_parts)
    )
    spec = spec._replace(placement=spec.placement._replace(query_layout=queries, key_layout=keys))
    with outside_graph_pools():
        return program_of(spec).forward(spec.inputs)[0][:2]


_OP = define_op(
    f"attention_inference(SymInt[] query_parts, SymInt[] key_parts, {SCHEMA}) -> (Tensor, Tensor)",
    _kernel,
    lambda query_parts, key_parts, *arguments: call.empty_results(unflatten(arguments))[:2],
    communicates=True,
    capturable=True,
)
