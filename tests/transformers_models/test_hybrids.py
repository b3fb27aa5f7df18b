"""Gated delta nets, Mamba-2 and short convolutions, against the unsharded model."""

import copy
import inspect
import sys
import warnings
from functools import partial
from types import MethodType, ModuleType
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from cp_kernels.integrations.transformers import architecture, compat
from cp_kernels.parallel.mesh import Grid
from cp_kernels.runtime import head_exchange
from tests.known import Known
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.compare import compare_gradients, compare_outputs, compare_step, padding
from tests.transformers_models.tiny import preload, text_inputs, tiny_model, tiny_pair
from tests.transformers_models.zoo import packed_positions, project, transformers

# In older releases LFM2's layers keep their keywords from the convolution, and it is refused.
HAS_LFM2 = hasattr(transformers.models.lfm2.modeling_lfm2, "causal_conv1d_forward")
HYBRIDS = ["qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "falcon_h1"] + ["lfm2"] * HAS_LFM2
preload(*HYBRIDS)
hub_kernels = transformers.integrations.hub_kernels
FUSED = {"causal_conv1d_fn": "causal_conv1d", "mamba2_chunk_scan": "mamba_ssm", "torch_chunk_gated_delta_rule": "fla"}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FEW_HEADS = {
    "qwen3_5_text": {**TWO_LAYERS, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 2, "n_groups": 1},
}
UNEVEN_HEADS = {  # a rank has part of one group and all of another; and padding is not zero after the projection
    "qwen3_5_text": {**TWO_LAYERS, "linear_num_key_heads": 5, "linear_num_value_heads": 10},
    "nemotron_h": {"mamba_num_heads": 10, "n_groups": 5, "use_bias": True},
}


def _compare_documents(model, reference, *rows, call=None):
    """The stock model needs GPU kernels to keep documents apart, so each runs alone."""
    ids = text_inputs(sum(rows[0]))["input_ids"]
    logits = (call or model)(input_ids=ids, position_ids=packed_positions(*rows)).logits
    alone = [
        torch.cat([reference(input_ids=part[None], use_cache=False).logits[0] for part in row.split(lengths)])
        for row, lengths in zip(ids, rows * (2 // len(rows)), strict=True)
    ]
    compare_outputs(logits, torch.stack(alone), "the packed logits")
    (project(logits) + project(torch.stack(alone))).backward()
    compare_gradients(model, reference)


def _exact(ring, ulysses, cases):
    mesh = make_mesh(ring, ulysses)
    for model_type, sizes in cases:
        model, reference = (each.train() for each in tiny_pair(model_type, parallel={"mesh": mesh}, **sizes))
        for length in (2, ring * ulysses):
            compare_step(model, reference, **text_inputs(length))
        compare_step(model, reference, **text_inputs(), attention_mask=padding(29, left=11, right=4))
        _compare_documents(model, reference, [1, 17, 2, 9])
        model.gradient_checkpointing_enable()
        _compare_documents(model, reference, [12, 11], [3, 1, 19])


def test_on_one_rank():
    run_ranks(1, _exact, 1, 1, list(FEW_HEADS.items())[:1])


@pytest.mark.extended
def test_each_hybrid():
    run_ranks(3, _exact, 3, 1, [(model_type, {}) for model_type in HYBRIDS])


@pytest.mark.parametrize(("ring", "ulysses"), [pytest.param(2, 2, marks=pytest.mark.extended), (1, 3)])
def test_any_mesh_and_head_count(ring, ulysses):
    run_ranks(ring * ulysses, _exact, ring, ulysses, [*FEW_HEADS.items(), *UNEVEN_HEADS.items()])


def _any_layout():
    grid = Grid.of(make_mesh(2, 2))
    order = torch.randperm(23, generator=torch.Generator().manual_seed(0))
    positions = order.split([9, 0, 13, 1])
    layout = tuple(tuple((at, at + 1) for at in own.tolist()) for own in positions)
    wholes = [torch.randn(2, 23, 6, 5), torch.randn(2, 23, 2, 3).bfloat16()]
    for ops in ("torch", None):
        exchange = head_exchange.HeadExchange(layout, grid, 6, 2, ops)
        tensors = [x[:, positions[grid.rank]].requires_grad_() for x in wholes]
        each, shared = exchange.to_heads(tensors)
        assert torch.equal(each, wholes[0][:, :, slice(*exchange.own.query)])
        assert torch.equal(shared, wholes[1][:, :, slice(*exchange.own.kv)])
        back = exchange.to_tokens(each)
        assert torch.equal(back, tensors[0])
        (back.square().sum() + shared.sum()).backward()
        assert torch.equal(tensors[0].grad, 2 * tensors[0])
        users = torch.tensor([2.0, 3.0])  # ranks have the heads 0-1, 2-3, 4 and 5
        assert torch.equal(tensors[1].grad.float(), users[:, None].expand_as(tensors[1]))


def test_the_exchange_takes_any_layout():
    run_ranks(4, _any_layout)


def _saved_bytes(model, mixer):
    sizes = {}

    def note(x):
        if not isinstance(x, torch.nn.Parameter):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda x: x)
    mixer.register_forward_pre_hook(Known(lambda *_: hooks.__enter__()))
    mixer.register_forward_hook(Known(lambda *_: hooks.__exit__()))
    return model(**text_inputs(256), use_cache=False).logits, sizes


def _costs():
    for model_type in HYBRIDS:
        pair = tiny_pair(model_type, max_position_embeddings=256)
        mixers = [architecture.mixers(each) for each in pair]
        with mock.patch.object(head_exchange, "_all_to_all", wraps=head_exchange._all_to_all) as exchanges:
            (logits, own), (_, whole) = (_saved_bytes(each, found[0]) for each, found in zip(pair, mixers, strict=True))
            assert exchanges.call_count == 2 * len(mixers[0]), model_type
            logits.sum().backward()
            assert exchanges.call_count == 4 * len(mixers[0]), model_type
        assert sum(own.values()) < 0.55 * sum(whole.values()), model_type


@pytest.mark.extended
def test_two_exchanges_each_way_and_a_share_of_the_activations():
    run_ranks(2, _costs)


def _training():
    mesh, everyone = make_mesh(ring=3), torch.distributed.init_device_mesh("cpu", (3,))
    for model_type, sizes in FEW_HEADS.items():  # the last rank has no heads
        for wrapper in ("ddp", "fsdp"):
            model, reference = (each.train() for each in tiny_pair(model_type, parallel={"mesh": mesh}, **sizes))
            if wrapper == "fsdp":
                for module in (*architecture.layers(model), model):
                    fully_shard(module, mesh=everyone)
            unused = model_type == "nemotron_h" and wrapper == "ddp"  # its experts
            wrapped = DistributedDataParallel(model, find_unused_parameters=unused) if wrapper == "ddp" else model
            optimizers = [torch.optim.SGD(each.parameters(), lr=0.02) for each in (model, reference)]
            for length in (29, 17, 29):
                ids = text_inputs(length)["input_ids"]
                losses = [each(input_ids=ids, labels=ids, use_cache=False).loss for each in (wrapped, reference)]
                compare_outputs(*losses, "the losses")
                sum(losses).backward()
                for optimizer in optimizers:
                    optimizer.step()
                compare_gradients(model, reference)


@pytest.mark.extended
def test_training_steps_under_ddp_and_fsdp():
    run_ranks(3, _training)


def _fused_kernels():
    """Stand-ins that note what they are given. The fused one would give a wrong result on this rank's tokens."""
    model, reference = (each.train() for each in tiny_pair("nemotron_h"))
    module, lengths = sys.modules[type(model).__module__], []

    def noting(stock, dim, x, *args, **kwargs):
        lengths.append(x.shape[dim])
        return stock(x, *args, **kwargs)

    right = reference(**text_inputs(), use_cache=False).logits
    with (
        mock.patch.dict(sys.modules, mamba_ssm=mock.Mock()),
        mock.patch.object(module, "mamba2_split_conv1d_scan_combined", lambda x, *_, **__: x[..., :32]),
        mock.patch.object(module, "causal_conv1d_fn", partial(noting, module.causal_conv1d_fn, 2)),
        mock.patch.object(module, "mamba2_chunk_scan", partial(noting, module.mamba2_chunk_scan, 1)),
        pytest.warns(UserWarning, match="fused kernel .* is bypassed"),
    ):
        compare_outputs(model(**text_inputs()).logits, right, "the logits")
    assert lengths == [29] * 4

    (mixer,) = architecture.mixers(model)
    mixer.forward = MethodType(lambda self, hidden_states, **kwargs: hidden_states, mixer)  # as use_kernels=True does
    mixer.kernel_layer_name = "Mixer"
    with mock.patch.object(compat, "is_hub_kernel"), pytest.warns(UserWarning, match="replaced forward is bypassed"):
        compare_outputs(model(**text_inputs()).logits, right, "the logits")
    with cp_kernels.unsharded(model), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*bypassed")
        assert not torch.allclose(model(**text_inputs(), use_cache=False).logits, right)


def test_fused_kernels_never_see_a_bare_shard():
    run_ranks(2, _fused_kernels)


def _fused_packages(module, calls):
    """Stand-ins for the three packages' functions, by the names that transformers looks up. They check their inputs."""
    convolve, scan, delta_rule = (inspect.unwrap(_function(module, name)) for name in FUSED)

    def each_document(name, run, tensors, sizes, dim=1):
        calls.append(name)
        assert len(tensors[0]) == 1 and sum(sizes) == tensors[0].shape[dim]
        return torch.cat([run(*each) for each in zip(*(x.split(sizes, dim) for x in tensors), strict=True)], dim)

    def sizes_of(seq_idx):
        assert seq_idx.dtype == torch.int32 and seq_idx.is_contiguous() and len(seq_idx) == 1
        return seq_idx.unique_consecutive(return_counts=True)[1].tolist()

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
        assert x.stride(1) == 1, "seq_idx needs the channels last"
        run = partial(convolve, weight=weight, bias=bias, activation=activation)
        return each_document("convolution", run, [x], sizes_of(seq_idx), dim=2)

    def mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, dt_bias, dt_softplus, dt_limit, seq_idx, cu_seqlens=None
    ):
        def run(x, dt, B, C):
            return scan(x, dt, A, B, C, chunk_size, D, dt_bias, dt_softplus=dt_softplus, dt_limit=dt_limit)

        return each_document("recurrence", run, [x, dt, B, C], sizes_of(seq_idx))

    def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu):
        def run(*tensors):
            return delta_rule(*tensors, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0]

        assert torch.equal(cu_seqlens, cu_seqlens_cpu)
        return each_document("recurrence", run, [q, k, v, g, beta], cu_seqlens.diff().tolist()), None

    return causal_conv1d_fn, mamba_chunk_scan_combined, chunk_gated_delta_rule


def _function(module, name):
    """Without the module that `kernels` makes of it."""
    function = getattr(module, name, len)
    return (
        inspect.getclosurevars(type(function).forward).nonlocals["func"] if hasattr(function, "forward") else function
    )


def _as_if_installed(module, calls, devices):
    """The module's functions, decorated again by transformers while it can import the stand-ins."""
    functions = {}
    for (name, package), fused in zip(FUSED.items(), _fused_packages(module, calls), strict=True):
        with (
            mock.patch.dict(sys.modules, {package: ModuleType(package)}),
            mock.patch.object(hub_kernels, "resolve_internal_import", return_value=fused),
            mock.patch.dict(getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}), {package: devices}),
        ):
            decorate = hub_kernels.use_kernel_func_from_hub_with_fallback(fused.__name__, package)
            if hasattr(module, name):
                functions[name] = decorate(inspect.unwrap(_function(module, name)))
    return mock.patch.multiple(module, **functions)


def _documents_in_one_call():
    for model_type, sizes in FEW_HEADS.items():
        model, reference = (each.train() for each in tiny_pair(model_type, **sizes))
        module, calls = sys.modules[type(model).__module__], []

        def fused(module=module, calls=calls, model=model, devices=("cpu",), **inputs):
            with _as_if_installed(module, calls, devices):
                return model(**inputs)

        for rows in (([1, 17, 2, 9],), ([12, 11], [3, 1, 19])):
            _compare_documents(model, reference, *rows, call=fused)
            assert calls == (["convolution"] * 3 + ["recurrence"]) * len(architecture.mixers(model)), model_type
            calls.clear()
        if hasattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"):
            _compare_documents(model, reference, [12, 11], call=partial(fused, devices=("cuda",)))
            assert not calls


def test_fused_kernels_get_all_documents_in_one_call():
    run_ranks(2, _documents_in_one_call)


def _refusals():
    with pytest.raises(NotImplementedError, match=r"sharded cache.*mamba mixes tokens outside attention"):
        cp_kernels.parallelize(tiny_model("jamba"), shard_generation=True)
    model, reference = tiny_pair("qwen3_5_text", **TWO_LAYERS)
    inputs = text_inputs()
    with pytest.raises(ValueError, match="seq_idx alone marks no documents"):
        model(**inputs, seq_idx=torch.zeros_like(inputs["input_ids"]))
    (mixer,) = architecture.mixers(model)
    with (
        mixer.register_forward_pre_hook(Known(lambda _, __, given: ((given["hidden_states"],), {})), with_kwargs=True),
        pytest.raises(NotImplementedError, match="would mix only this rank's tokens"),
    ):
        model(**inputs)
    with (
        mock.patch.object(torch, "split", lambda x, sizes, dim: [2 * part for part in x.split(sizes, dim)]),
        pytest.raises(NotImplementedError, match="between its convolution and its recurrence"),
    ):
        model(**inputs)
    compare_step(copy.deepcopy(model), reference, **inputs)


def test_what_cannot_be_split_is_refused():
    run_ranks(2, _refusals)


def _collated():
    """The flattening collator marks the documents for every kind of kernel."""
    model, reference = tiny_pair("qwen3_5_text", **TWO_LAYERS)
    documents = [{"input_ids": part.tolist()} for part in text_inputs()["input_ids"][0].split([9, 20])]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(documents)
    alone = [torch.tensor([each["input_ids"]]) for each in documents]
    right = sum(reference(input_ids=x, labels=x, num_items_in_batch=27, use_cache=False).loss for x in alone)
    loss = model(**batch).loss
    compare_outputs(loss, right, "the losses")
    (loss + right).backward()
    compare_gradients(model, reference)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(**batch).loss
    rounded.backward()
    assert abs(rounded / right - 1) < torch.finfo(torch.bfloat16).eps ** 0.5


def test_the_flattening_collator_and_autocast():
    run_ranks(2, _collated)


def _adapted(config):
    import peft

    for first in (True, False):
        model, reference = (tiny_model("qwen3_5_text", **TWO_LAYERS) for _ in range(2))
        if first:
            cp_kernels.parallelize(model)
        adapted = []
        for each in (model, reference):
            torch.manual_seed(0)
            adapted.append(peft.get_peft_model(each, config))
        compare_step(cp_kernels.parallelize(adapted[0]) if not first else adapted[0], adapted[1], **text_inputs())


def test_adapters_before_or_after_and_a_wrapped_convolution():
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["in_proj_qkv", "out_proj"], "modules_to_save": ["conv1d"]}
    run_ranks(2, _adapted, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
