"""torch's `context_parallel()` and `_ContextParallel`, with the backend set, against unsharded SDPA."""

import copy
import importlib
import itertools
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import _attention as cp
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels.diagnostics.reference import reference_attention
from tests.blocks.stand_ins import standing_in
from tests.ranks import make_mesh, run_ranks

needs_module_style = pytest.mark.skipif(not hasattr(cp, "_ContextParallel"), reason="needs torch 2.10")


class Attention(nn.Module):
    def forward(self, query, key, value, **options):
        return scaled_dot_product_attention(query, key, value, **options)  # a name that no patch of F reaches


def _start():
    cp_kernels.set_attention_backend("cp_triton")
    return make_mesh(ring=dist.get_world_size())["ring"]


def _parallel_module(mesh):
    style = cp._ContextParallel(seq_dim=2, attention_type=cp._ContextParallel.AttentionType.SDPA)
    return parallelize_module(Attention(), mesh, style)


def _mine(x, balanced, dim=2):
    rank, world = dist.get_rank(), dist.get_world_size()
    if not balanced:
        return x.chunk(world, dim)[rank]
    chunks = x.chunk(2 * world, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


@contextmanager
def _sharding(style, mesh, tensors, balanced):
    """Yields the module to call, and this rank's tensors, both as torch makes them."""
    if style == "module":
        balancer = cp._HeadTailLoadBalancer(tensors[0].shape[2], mesh.size(), "cpu") if balanced else None
        yield _parallel_module(mesh), cp._context_parallel_shard(mesh, tensors, [2] * len(tensors), balancer)
    else:
        cp._cp_options.enable_load_balance = balanced
        buffers = [x.clone() for x in tensors]
        with cp.context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * len(buffers)):
            yield Attention(), [x.clone() for x in buffers]


def _check(style, mesh, balanced, length=12, kv_heads=4, call=lambda module, *leaves: module(*leaves), **options):
    whole = [torch.randn(2, heads, length, 8) for heads in (4, kv_heads, kv_heads, 4)]
    with _sharding(style, mesh, whole, balanced) as (module, (*local, dout)):
        leaves = [x.requires_grad_() for x in local]
        out = call(lambda *tensors: module(*tensors, **options), *leaves)
    cp._cp_options.enable_load_balance = not balanced  # as the next batch may set it
    out.backward(dout)

    right_leaves = [x.requires_grad_() for x in whole[:3]]
    right = F.scaled_dot_product_attention(*right_leaves, **options)
    right.backward(whole[3])
    for result, expected in zip(
        (out, *(x.grad for x in leaves)), (right, *(x.grad for x in right_leaves)), strict=True
    ):
        torch.testing.assert_close(result, _mine(expected, balanced))


STYLES = pytest.mark.parametrize("style", ["context", pytest.param("module", marks=needs_module_style)])


def _options(style):
    mesh = _start()
    for balanced, causal in itertools.product((True, False), repeat=2):
        _check(style, mesh, balanced, is_causal=causal)
    _check(style, mesh, True, kv_heads=2, is_causal=True, enable_gqa=True, scale=0.9)
    _check(style, mesh, False, length=11, is_causal=True)


@STYLES
def test_layouts_and_options(style):
    run_ranks(3, _options, style)


def _checkpointing(style):
    mesh = _start()
    for balanced, reentrant in itertools.product((True, False), repeat=2):
        _check(
            style,
            mesh,
            balanced,
            is_causal=True,
            call=lambda *arguments, reentrant=reentrant: checkpoint(*arguments, use_reentrant=reentrant),
        )


@STYLES
def test_checkpointing_with_backward_outside_the_context(style):
    run_ranks(2, _checkpointing, style)


def _multihead_attention():
    mesh, module, whole = _start(), nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 12, 8)
    x, reference = whole.clone(), copy.deepcopy(module)
    with cp.context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
        local = x.clone()
        out = checkpoint(module, local, local, local, need_weights=False, use_reentrant=False)[0]
        out.square().sum().backward()
    right = reference(whole, whole, whole, need_weights=False)[0]
    right.square().sum().backward()
    dist.all_reduce(module.in_proj_weight.grad)
    torch.testing.assert_close(out, _mine(right, True, dim=1))
    torch.testing.assert_close(module.in_proj_weight.grad, reference.in_proj_weight.grad)


def test_a_call_inside_torch_with_backward_inside_the_context():
    run_ranks(2, _multihead_attention)


def _kernels():
    mesh, whole = _start(), [torch.randn(1, 2, 16, 8, dtype=torch.bfloat16)] * 3
    with _sharding("context", mesh, whole, True) as (module, local):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(ValueError, match='block="cudnn" cannot take'):
            module(*local)
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            assert module(*local).shape == local[0].shape
        with standing_in("cudnn") as calls:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = checkpoint(module, *(x.requires_grad_() for x in local), use_reentrant=True)
            forward_calls = list(calls)
            out.sum().backward()
            assert forward_calls and calls.count(calls[0]) == 2 * len(forward_calls)  # recomputed with cuDNN too


def test_sdpa_kernel_chooses_the_block():
    run_ranks(2, _kernels)


def _strides(device):
    example = importlib.import_module("examples.torch_context_parallel")
    device = torch.empty(0, device=device).device  # a CUDA mesh leaves an initialised device alone
    mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("ring",), backend_override={"ring": "gloo"})
    with standing_in("cudnn") if device.type == "cpu" else nullcontext() as calls:
        errors = example.errors(mesh, device, SDPBackend.CUDNN_ATTENTION)
    assert calls != []
    for name, (sharded, unsharded) in errors.items():
        assert sharded <= (2 if name == "out" else 3) * unsharded, errors


@needs_module_style
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.extended), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def test_the_example_with_cudnn_forced_and_a_gradient_of_zero_strides(device):
    run_ranks(2, _strides, device)


def _refusals(style):
    mesh, whole = _start(), [torch.randn(1, 4, 12, 8)] * 3
    with _sharding(style, mesh, whole, True) as (module, (query, key, value)):
        for arguments, options, kind, message in (
            ((query, key, value), {"attn_mask": torch.zeros(6, 6)}, NotImplementedError, "attn_mask"),
            ((query, key[:, :2], value[:, :2]), {}, ValueError, "enable_gqa=True"),
            ((query[0], key[0], value[0]), {}, ValueError, r"\(batch, heads, tokens, head_dim\)"),
            ([query[:, :, :5]] * 3, {"is_causal": True}, ValueError, "even number"),
        ):
            with pytest.raises(kind, match=message):
                module(*arguments, **options)
    _check(style, mesh, True, is_causal=True)  # whose reference would be sharded too, had a scope stayed open


@STYLES
def test_refusals(style):
    run_ranks(2, _refusals, style)


def _per_document(*lengths):
    return cp._PerDocumentHeadTailLoadBalancer(list(lengths), 2, "cpu")


def _other_balancers():
    mesh = _start()
    module = _parallel_module(mesh)
    for balancer in (_per_document([4, 8]), _per_document([8, 4], [8, 4]), _per_document([4, 8], [4, 4, 4])):
        whole = [torch.randn(2, 2, 12, 8) for _ in range(4)]
        right = F.scaled_dot_product_attention(*(x.requires_grad_() for x in whole[:3]), is_causal=True)
        expected = [right, *torch.autograd.grad(right, whole[:3], whole[3])]
        local = cp._context_parallel_shard(mesh, [x.detach() for x in whole + expected], [2] * 8, balancer)
        leaves = [x.requires_grad_() for x in local[:3]]
        out = checkpoint(module, *leaves, is_causal=True, use_reentrant=False)
        torch.testing.assert_close([out, *torch.autograd.grad(out, leaves, local[3])], local[4:])

    with pytest.raises(ValueError, match="2 rows of 4 tokens, but the last load balancer laid out 2 of 6"):
        module(*[x[:, :, :4] for x in leaves], is_causal=True)
    batches = [
        cp._context_parallel_shard(mesh, [whole[3]] * 3, [2] * 3, _per_document(each)) for each in ([4, 8], [12])
    ]
    with pytest.raises(ValueError, match=r"two different orders.*just before its forward"):
        module(*batches[0], is_causal=True)


@needs_module_style
def test_the_per_document_balancer():
    run_ranks(2, _other_balancers)


def _dropout(style):
    mesh, whole = _start(), [torch.randn(2, 4, 12, 8) for _ in range(4)]
    for balanced, causal in itertools.product((True, False), repeat=2):
        torch.manual_seed(1)
        options = {"causal": causal, "dropout": 0.4, "dropout_seed": int(torch.randint(2**63 - 1, ()))}
        right_leaves = [x.clone().requires_grad_() for x in whole[:3]]
        right = reference_attention(*(x.transpose(1, 2) for x in right_leaves), **options)[0].transpose(1, 2)
        expected = [right, *torch.autograd.grad(right, right_leaves, whole[3])]
        with _sharding(style, mesh, whole, balanced) as (module, (*leaves, dout)):
            torch.manual_seed(1)
            out = module(*(x.requires_grad_() for x in leaves), is_causal=causal, dropout_p=0.4)
        torch.testing.assert_close(
            [out, *torch.autograd.grad(out, leaves, dout)], [_mine(x, balanced) for x in expected]
        )


@STYLES
def test_dropout(style):
    run_ranks(2, _dropout, style)


def _back_to_native():
    source = importlib.import_module(cp._templated_ring_attention.__module__)
    owners = (source, source._ContextParallel, torch.utils.checkpoint.CheckpointFunction, F)
    before = [dict(vars(owner)) for owner in owners]
    mesh, x = _start(), torch.randn(1, 2, 6, 8)
    cp_kernels.set_attention_backend("cp_triton")  # twice is once
    module = _parallel_module(mesh)
    module(x, x, x)
    with pytest.raises(RuntimeError, match="before parallelize_module"):
        source._templated_ring_attention()

    cp_kernels.set_attention_backend("native")
    assert [dict(vars(owner)) for owner in owners] == before
    seen = []
    module.forward = lambda *tensors: seen.append(type(tensors[0]).__name__) or tensors[0]
    assert type(module(x, x, x)) is torch.Tensor and seen == ["DTensor"]


@needs_module_style
def test_native_restores_torchs_own():
    run_ranks(2, _back_to_native)


def _compiled(style):
    mesh = _start()
    _check(
        style, mesh, True, is_causal=True, call=torch.compile(lambda f, *x: f(*x), backend="aot_eager", fullgraph=True)
    )
    _check(style, mesh, False, is_causal=True, call=torch.compile(lambda f, *x: f(*x), backend="aot_eager"))


@pytest.mark.extended
@STYLES
def test_under_torch_compile(style):
    run_ranks(2, _compiled, style)


def test_a_moved_private_api_is_an_error(monkeypatch):
    source = importlib.import_module(cp._templated_ring_attention.__module__)
    shard_buffers = source._context_parallel_buffers
    monkeypatch.delattr(source, "_distribute_function")
    with pytest.raises(RuntimeError, match=r"has moved.*_distribute_function"):
        cp_kernels.set_attention_backend("cp_triton")
    assert source._context_parallel_buffers is shard_buffers


def test_an_unknown_backend():
    with pytest.raises(ValueError, match='"cp_triton" or "native"'):
        cp_kernels.set_attention_backend("flash")


def _flex():
    from torch.distributed.tensor.experimental._attention import _context_parallel_shard
    from torch.nn.attention.flex_attention import create_block_mask

    mesh = init_device_mesh("cpu", (2,))
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, "cpu")
    with mock.patch("torch.compile", lambda function, **_: function), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for backend in ("native", "cp_triton", "cp_triton"):
            cp_kernels.set_attention_backend(backend)
            _context_parallel_shard(mesh, [mask], [2])
            assert sum("RingAttentionTransform" in str(each.message) for each in caught) == (backend != "native")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot split a BlockMask")
def test_flex_attention_warns_once_that_it_is_not_ours():
    run_ranks(2, _flex)
