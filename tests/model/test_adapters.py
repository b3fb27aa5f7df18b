"""Adapters, and libraries that change a model, against the unsharded model."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models import zoo
from tests.diffusers_models.compare import assert_same
from tests.drift import run_cases
from tests.ecosystem import load, needs_ecosystem
from tests.model.subjects import LLAMA, blocks_of, denoise, inputs_of, make
from tests.model.twins import assert_same_script, matrix_work, step
from tests.transformers_models.tiny import preload
from tests.transformers_models.zoo import build, packed_positions, tokens

preload("bert", "mixtral", "qwen3_5_text")


def _lora(**options):
    return peft.LoraConfig(
        **{"r": 2, "target_modules": ["q_proj", "v_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options
    )


def _with_adapters(*configs):
    model = build()
    torch.manual_seed(1)
    model = peft.get_peft_model(model, configs[0])
    for index, config in enumerate(configs[1:]):
        model.add_adapter(f"other{index}", config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _peft():
    ids = tokens()
    ids[0, 12:14] = ids[1, 4:6] = torch.tensor([7, 8])
    for config in (
        _lora(alora_invocation_tokens=[7, 8]),
        _lora(velora_config={"num_groups": 4}),
        _lora(layer_replication=[[0, 2], [1, 2]]),
        peft.LilyConfig(target_modules=["q_proj", "up_proj"], r=2, task_type="CAUSAL_LM"),
    ):
        stock, script = _with_adapters(copy.deepcopy(config)), partial(step, input_ids=ids, use_cache=False)
        assert_same(script(cp_kernels.parallelize(_with_adapters(copy.deepcopy(config)), ring=2)), script(stock))

    late = cp_kernels.parallelize(build(), ring=2)
    for model in (late, stock := build()):
        torch.manual_seed(1)
        peft.get_peft_model(model, _lora(layer_replication=[[0, 2], [1, 2]], init_lora_weights=False))
    assert_same(step(late, ids, use_cache=False), step(stock, ids, use_cache=False))

    plain = cp_kernels.parallelize(_with_adapters(_lora(use_dora=True)), ring=2)
    plain(input_ids=ids)
    assert parallelism_of(plain.get_base_model()).transient.is_stock

    inputs = {"input_ids": ids, "position_ids": packed_positions([5, 14], [19]), "adapter_names": ["default", "other0"]}
    with torch.no_grad():
        stock = _with_adapters(_lora(), _lora()).eval()
        model = cp_kernels.parallelize(copy.deepcopy(stock), ring=2)
        assert_same(model(**inputs, use_cache=False).logits, stock(**inputs, use_cache=False).logits)


def _x_lora(folder):
    folder = folder / str(dist.get_rank())
    for name in "01":
        torch.manual_seed(int(name))
        peft.get_peft_model(build(), _lora(init_lora_weights=False, r=2 + int(name))).save_pretrained(folder / name)

    def mixed():
        config = peft.XLoraConfig(
            task_type="CAUSAL_LM",
            hidden_size=24,
            xlora_dropout_p=0.0,
            adapters={name: str(folder / name) for name in "01"},
        )
        return peft.get_peft_model(build(use_cache=False), config)

    assert_same_script(mixed, lambda model: step(model, input_ids=tokens()))


def test_peft(tmp_path):
    run_cases(2, _peft, partial(_x_lora, tmp_path))


def _cache_dit():
    cache_dit = load("cache_dit")
    patterns = {zoo.WAN: cache_dit.ForwardPattern.Pattern_2, zoo.QWEN: cache_dit.ForwardPattern.Pattern_1}
    for name, pattern in patterns.items():

        def enable(model, pattern=pattern):
            config = cache_dit.DBCacheConfig(
                Fn_compute_blocks=1,
                Bn_compute_blocks=0,
                max_warmup_steps=1,
                residual_diff_threshold=0.15,
                num_inference_steps=6,
            )
            adapter = cache_dit.BlockAdapter(
                transformer=model, blocks=blocks_of(model), forward_pattern=pattern, check_forward_pattern=False
            )
            cache_dit.enable_cache(adapter, cache_config=config)

        model = assert_same_script(partial(zoo.build, name, num_layers=3), partial(denoise, name), enable)
        cached, exact = denoise(name, model), denoise(name, zoo.build(name, num_layers=3))
        assert 0 < sum(not torch.allclose(cached[key], exact[key], atol=1e-4) for key in exact) < 5, name


def _torchao():
    ao = load("torchao.quantization")
    first = ("x_embedder", "0.self_attn.v_proj")  # later layers' inputs differ in their last bits, and may round apart
    for name in (zoo.FLUX, LLAMA):
        for granularity, is_stock in ((ao.PerTensor(), False), (ao.PerRow(), True)):
            config = ao.Int8DynamicActivationInt8WeightConfig(granularity=granularity)
            quantize = lambda model, config=config: ao.quantize_(model, config, lambda _, path: path.endswith(first))  # noqa: E731
            with torch.no_grad():
                model = assert_same_script(
                    partial(make, name), lambda each, name=name: each(**inputs_of(name))[0], quantize
                )
            assert parallelism_of(model).transient.is_stock == is_stock
            assert not parallelism_of(model).gathers


def _sentence_transformers():
    library = load("sentence_transformers")
    texts = ["Each rank holds a part of the sequence. " * 12, "A short one."]
    stock = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model = cp_kernels.parallelize(copy.deepcopy(stock))
    assert_same(*(each.encode(texts, convert_to_tensor=True) for each in (model, stock)))
    assert matrix_work(model.encode, texts) < 0.55 * matrix_work(stock.encode, texts)


@pytest.mark.extended
@needs_ecosystem
@pytest.mark.parametrize("case", [_cache_dit, _torchao, _sentence_transformers])
def test_real_libraries(case):
    run_cases(2, case)
