"""Remove private names from torch and the hosts, as a later release might, and only then import cp_kernels.

With no arguments, run each case on two ranks. With names, remove them all, import, and print how many could be removed.
"""

import multiprocessing
import re
import sys
import tempfile
import traceback
from datetime import timedelta
from functools import reduce
from importlib import import_module
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention


def _owner(name):
    module, _, path = name.partition(":")
    *parents, last = path.split(".")
    return reduce(getattr, parents, import_module(module)), last


def attend(cp, **options):
    x = torch.randn(1, 8, 2, 16)
    expected = scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2)
    torch.testing.assert_close(cp.attention(x, x, x, **options), expected)


def attend_with_triton(cp):
    attend(cp, block="triton")


def merge(cp):
    out, lse = torch.ones(1, 4, 2, 8), torch.zeros(1, 4, 2)
    torch.testing.assert_close(cp.merge(out, lse, 3 * out, lse)[0], 2 * out)


def gather(cp, compiled=False):
    sharding, x = cp.Sharding.contiguous(8, dist.group.WORLD), torch.arange(8.0)[None]
    function = torch.compile(sharding.gather, backend="aot_eager", fullgraph=True) if compiled else sharding.gather
    assert torch.equal(function(sharding.split(x)), x)


def compiled_gather(cp):
    gather(cp, compiled=True)


def take_over_torch(cp):
    cp.set_attention_backend("cp_triton")


def flux(cp, backend=None, parallel=False):
    from tests.diffusers_models import zoo

    model, inputs = zoo.build("FluxTransformer2DModel"), zoo.inputs_for("FluxTransformer2DModel")
    expected = model(**inputs).sample
    if backend:
        model.set_attention_backend(backend)
    if parallel:
        cp.parallelize(model, ring=2)
    torch.testing.assert_close(model(**inputs).sample, expected, atol=1e-4, rtol=1e-4)


def flux_on_our_backend(cp):
    flux(cp, backend="cp_triton")


def parallel_flux(cp):
    flux(cp, parallel=True)


def llama(cp, parallel=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)), torch.arange(8)[None]
    expected = model(input_ids=tokens, labels=tokens).loss
    if parallel:
        cp.parallelize(model, ring=2)
    torch.testing.assert_close(model(input_ids=tokens, labels=tokens).loss, expected)


def parallel_llama(cp):
    llama(cp, parallel=True)


# The name, what then raises, and what still works.
CASES = [
    ("torch:_scaled_dot_product_flash_attention_for_cpu", None, [attend]),  # the next kernel takes the call
    ("torch._C:_len_torch_dispatch_stack", attend, [llama]),
    ("torch.fx.node:has_side_effect", compiled_gather, [gather]),
    ("torch.distributed:ProcessGroup._allgather_base", gather, [attend, merge]),
    ("torch.nn.attention:_cur_sdpa_kernel_backends", take_over_torch, [attend, gather]),
    ("torch.utils._pytree:tree_map_only", parallel_llama, [llama, attend, gather]),
    ("triton:knobs", attend_with_triton, [attend, merge]),
    ("diffusers.models.attention_dispatch:_AttentionBackendRegistry.register", parallel_flux, [flux, parallel_llama]),
    ("diffusers.hooks.context_parallel:ContextParallelSplitHook", parallel_flux, [flux, flux_on_our_backend]),
    ("transformers.masking_utils:AttentionMaskInterface.register", parallel_llama, [llama, parallel_flux]),
]


def _rank_main(rank, folder, name, broken, working):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    owner, attribute = _owner(name)
    delattr(next(each for each in getattr(owner, "__mro__", [owner]) if attribute in vars(each)), attribute)
    import cp_kernels

    if broken:
        with pytest.raises((RuntimeError, ValueError)) as caught:
            broken(cp_kernels)
        told = "".join(traceback.format_exception_only(caught.value))
        assert re.search(rf"(has moved|could not be registered).*{attribute}", told), told
    for feature in working:
        feature(cp_kernels)
    dist.barrier()


def run_cases():
    """Ranks fork from this process, which has imported the slow modules but not cp_kernels."""
    for module in ("torch._dynamo", "transformers.models.llama.modeling_llama", "diffusers.models.transformers"):
        import_module(module)
    torch.compile(abs, backend="aot_eager")  # whose own imports need some of the names
    context = multiprocessing.get_context("fork")
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            ranks = [context.Process(target=_rank_main, args=(rank, folder, *case), daemon=True) for rank in range(2)]
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                assert not any(process.exitcode for process in ranks), case[0]
                wait(running)
            assert [process.exitcode for process in ranks] == [0, 0], case[0]
    print("all cases passed")


def import_without(names):
    owners = [_owner(name) for name in set(names) if "()" not in name]
    removed = 0
    for owner, attribute in owners:
        try:
            delattr(owner, attribute)
        except (AttributeError, TypeError):  # an inherited name, or one of a builtin class
            continue
        removed += 1
    import_module("cp_kernels")
    print(removed)


if __name__ == "__main__":
    assert "cp_kernels" not in sys.modules
    if sys.argv[1:]:
        import_without(sys.argv[1:])
    else:
        run_cases()
