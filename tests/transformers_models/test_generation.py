"""A cache that each rank keeps its share of: by hand, and through `generate`."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import cp_kernels
from cp_kernels.parallel.mesh import Grid
from cp_kernels.runtime import merge_ranks
from tests.drift import run_cases
from tests.known import Known
from tests.marks import extended, slow
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.compare import compare_outputs, padding
from tests.transformers_models.tiny import image_inputs, preload, text_inputs, tiny_pair
from tests.transformers_models.zoo import build_pair, cache_of, packed_positions, tokens, transformers

OTHERS = ["qwen3_5_text", "falcon_h1", "nemotron_h", "gemma4_text", "llama4_text", "deepseek_v3"]
preload(*OTHERS, "gemma3", "qwen3_vl")
GENERATING = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}


def _pair(family="llama", mesh=None, **options):
    parallel = {"shard_generation": True, **({"mesh": mesh} if mesh else {"ring": dist.get_world_size()})}
    return [each.eval() for each in build_pair(family, parallel, **options)]


def _decode(model, first, sizes, cache):
    output, logits = model(tokens(2, first), use_cache=True, **cache), []
    for seed, size in enumerate(sizes):
        logits.append(output.logits)
        output = model(tokens(2, size, seed), **cache_of(output))
    return torch.cat([*logits, output.logits], dim=1), *cache_of(output).values()


@torch.no_grad()
def _by_hand(ring, ulysses):
    mesh = make_mesh(ring, ulysses)
    for family in ("llama", "gemma2", "gpt_oss", "gpt2"):
        model, reference = _pair(family, mesh)
        for first in (19, ring * ulysses, 1):  # with one token, some ranks have no keys yet
            results = [_decode(each, first, [1, 1, 7, 1, 1], {})[0] for each in (model, reference)]
            compare_outputs(*results, f"{family}'s logits")


@pytest.mark.parametrize(("ring", "ulysses"), [(3, 1), pytest.param(2, 2, marks=pytest.mark.extended)])
def test_a_decoding_loop_by_hand(ring, ulysses):
    run_ranks(ring * ulysses, _by_hand, ring, ulysses)


def _growth():
    model, reference = _pair("gemma2", sliding_window=7)
    with torch.inference_mode():  # whose tensors cannot be written afterwards
        (_, cache), (_, right) = (_decode(each, 300, [1, 1], {}) for each in (model, reference))
    name, addresses = next(iter(cache_of(reference(tokens())))), []
    with torch.no_grad():
        snapshot = copy.deepcopy(cache), copy.deepcopy(right)
        for (own, whole), seeds in (((cache, right), range(8)), (snapshot, range(8, 11))):
            for step in (tokens(2, 1, seed) for seed in seeds):
                compare_outputs(model(step, **{name: own}).logits, reference(step, **{name: whole}).logits, "logits")
                addresses.append(cache.layers[1].keys.data_ptr())
    assert len(set(addresses[1:])) == 1  # each rank's first token has moved it out of inference mode


def _shallow_copy(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


@torch.no_grad()
def _branches():
    """Two caches share their tensors, and one is cropped and continued before the other is."""
    pair = _pair()
    (name,) = cache_of(pair[1](tokens()))
    for cropped, added in ((4, 4), (12, 4), (0, 70)):
        results = []
        for model in pair:
            cache = _decode(model, 19, [3, 2, 2], {})[1]
            kept = _shallow_copy(cache)
            if cropped:
                cache.crop(-cropped)
            steps = ((tokens(2, added, 7), cache), (tokens(2, 1, 8), kept), (tokens(2, 1, 9), cache))
            results.append(torch.cat([model(step, **{name: each}).logits for step, each in steps], dim=1))
        compare_outputs(*results, f"the logits after cropping {cropped}")


def test_the_cache_grows_in_place_and_spares_its_copies():
    run_cases(2, _growth, _branches)


def compare_conversation(model, reference, sizes, mask=None, cache=dict):
    """Return the matrix FLOPs of each call, over the reference's."""
    outputs, shares, length = [cache(), cache()], [], 0
    for seed, size in enumerate(sizes):
        if size < 0:
            for each in outputs:
                next(iter(each.values())).crop(size)
        length += size
        if size > 0:
            inputs = {"input_ids": tokens(2, size, seed) % 50 + 3, "use_cache": True}
            inputs |= {} if mask is None else {"attention_mask": mask[:, :length]}
            logits, flops = [], []
            for index, each in enumerate((model, reference)):
                with FlopCounterMode(display=False) as counter:
                    output = each(**inputs, **outputs[index], logits_to_keep=1 if seed == 0 else 0)
                outputs[index] = cache_of(output)
                logits.append(output.logits)
                flops.append(sum(n for name, n in _linears(counter) if "layers" in name or ".h." in name))
            compare_outputs(*logits, f"the logits of call {seed}")
            shares.append(flops[0] / max(flops[1], 1))
    return shares


def _linears(counter):
    names = (name for name in counter.get_flop_counts() if name.endswith(("proj", "c_fc")))
    return [(name, sum(counter.get_flop_counts()[name].values())) for name in names]


@torch.no_grad()
def _second_prompts(ring, ulysses, families):
    mesh, world = make_mesh(ring, ulysses), ring * ulysses
    for family in families:
        model, reference = _pair(family, mesh, **{"sliding_window": 23} if family in ("gemma2", "gpt_oss") else {})
        shares = compare_conversation(model, reference, [19, 1, 1, 1, 70, 1, 2, 65, 1])
        assert max(shares[4], shares[7]) < 1.1 / world and shares[5] == 1
        compare_conversation(model, reference, [19, 70, 1], padding(90, left=16))
    model, reference = _pair("mistral", mesh)  # a cache that knows of no window, and so can be cropped
    (name,) = cache_of(reference(tokens()))
    compare_conversation(model, reference, [9, 66, -30, 1, 1, 64], cache=lambda: {name: transformers.DynamicCache()})
    seen = []
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, args, out: seen.append(out.shape[1]))
    assert compare_conversation(model, reference, [19, 1, 70, 1], padding(91, left=3))[2] < 1.1 / world
    assert seen == [19, 1, 70, 1]


@pytest.mark.parametrize(
    ("ring", "ulysses", "families"),
    [(2, 1, ["gemma2"]), *extended((2, 2, ["gpt_oss"])), *slow((2, 2, ["llama", "gpt2"]))],
)
def test_another_long_prompt_is_split(ring, ulysses, families):
    run_ranks(ring * ulysses, _second_prompts, ring, ulysses, families)


def _bytes(layer):
    return sum(x.untyped_storage().nbytes() for x in (layer.keys, layer.values))


@torch.no_grad()
def _shares():
    model, reference = _pair("gemma2", sliding_window=61)
    seen = []
    model.model.layers[0].register_forward_pre_hook(Known(lambda _, args: seen.append(args[0].shape[1])))
    for sizes in ([], [1] * 6):
        own, whole = (_decode(each, 300, sizes, {})[1] for each in (model, reference))
        assert own.get_seq_length() == whole.get_seq_length() == 300 + len(sizes)
        for layer, right in zip(own.layers, whole.layers, strict=True):
            per_token = right.keys[:, :, 0].nbytes * 2
            assert _bytes(layer) <= (right.keys.shape[2] / 3 + len(sizes) / 2) * per_token
    assert seen[0] == 100


def test_each_rank_computes_and_keeps_its_share():
    run_ranks(3, _shares)


def _compare_generation(model, reference, **inputs):
    """The first rank's random state decides."""
    torch.manual_seed(5 + dist.get_rank())
    result = model.generate(**inputs, **GENERATING)
    torch.manual_seed(5)
    right = reference.generate(**inputs, **GENERATING)
    assert torch.equal(result.sequences, right.sequences)
    compare_outputs(torch.stack(result.logits), torch.stack(right.logits), "the logits")
    return result


def _generate():
    prompt = {"input_ids": tokens(), "attention_mask": padding(19, left=16)}
    for family in ("llama", "mistral", "gemma2"):
        model, reference = _pair(family)
        for options in ({}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}, {"use_cache": False}):
            result = _compare_generation(model, reference, **prompt, **options)
    result = _compare_generation(model, reference, input_ids=tokens(1))
    (cache,) = cache_of(result).values()
    assert cache.layers[1].keys.shape[2] < 10
    more = torch.cat([result.sequences, tokens(1, 4)], dim=1)  # a conversation's next turn
    again = model.generate(more, **cache_of(result), **GENERATING)
    assert torch.equal(again.sequences, reference.generate(more, **GENERATING).sequences)
    _compare_generation(model, reference, **prompt, prefill_chunk_size=8)
    # Guesses that turn out wrong are cropped from the cache.
    _compare_generation(*_pair(), input_ids=tokens(1, 6).repeat(1, 3), prompt_lookup_num_tokens=3)


def test_generate():
    run_ranks(3, _generate)


def _other_models():
    parallel = {"ring": 3, "shard_generation": True}
    for model_type in OTHERS:
        pair = tiny_pair(model_type, parallel=parallel)
        _compare_generation(*pair, **text_inputs(), attention_mask=padding(29, left=7), do_sample=True)
        _compare_generation(*pair, **text_inputs(3), num_beams=2)
        _compare_generation(*pair, **text_inputs(1))  # some ranks have no keys yet
    for model_type in ("gemma3", "qwen3_vl"):
        pair = tiny_pair(model_type, "image-text", parallel)
        _compare_generation(*pair, **image_inputs(pair[1]), attention_mask=padding(29, left=2))


@pytest.mark.extended
def test_generate_with_hybrids_images_and_shared_or_latent_keys():
    run_ranks(3, _other_models)


def _given_caches():
    model, reference = _pair("mistral")
    (name,) = cache_of(reference(tokens()))
    right, _ = _decode(reference, 19, [1, 2], {})
    for cache in (None, transformers.DynamicCache(), transformers.DynamicCache(config=model.config)):
        logits, filled = _decode(model, 19, [1, 2], {name: cache})  # with gradients on, as scripts forget no_grad
        compare_outputs(logits, right, "the logits")
        assert cache is None or cache is filled
    with pytest.raises(NotImplementedError, match="sharded cache has no backward"):
        logits[:, -1].sum().backward()
    with torch.no_grad():
        filled.reset()
        compare_outputs(_decode(model, 19, [1, 2], {name: filled})[0], right, "after a reset")
        copies = [copy.deepcopy(filled) for _ in range(2)]
        assert torch.equal(*(model(tokens(2, 1), **{name: each}).logits for each in copies))
        assert cache_of(model(tokens(), **{name: None}))[name].get_seq_length() == 19  # a loop that starts from None


def test_the_callers_own_cache():
    run_ranks(2, _given_caches)


def _refusals():
    model, reference = _pair()
    ids, one = tokens(), tokens(2, 1)
    with torch.no_grad():
        sharded, whole = (cache_of(each(ids, use_cache=True)) for each in (model, reference))
        packed = cache_of(model(ids, position_ids=packed_positions([9, 10]), use_cache=True))
    training = cache_of(model.train()(ids, use_cache=True))
    model.eval()
    for call, kind, message in (
        (lambda: model(one, **whole), NotImplementedError, "filled by an unsharded call"),
        (lambda: model(one, **packed), NotImplementedError, "this cache is empty"),
        (lambda: reference(one, **training), NotImplementedError, "this cache is empty"),
        (lambda: reference(one, **sharded), RuntimeError, "only this rank's keys"),
        (lambda: model(tokens(2, 1, seed=dist.get_rank()), **sharded), ValueError, "input_ids"),
        (lambda: model.generate(ids, max_new_tokens=2, cache_implementation="static"), NotImplementedError, "Static"),
        (lambda: cp_kernels.parallelize(model.model, shard_generation=True), ValueError, "model that generates"),
    ):
        with pytest.raises(kind, match=message):
            call()
    hybrid, _ = tiny_pair("falcon_h1", parallel={"ring": 2, "shard_generation": True})
    with pytest.raises((NotImplementedError, ValueError), match=r"past states|stateful"):  # older releases refuse too
        hybrid.generate(ids[:1].repeat(1, 2) % 60, max_new_tokens=4, prompt_lookup_num_tokens=3)
    compare_outputs(model(one, **sharded).logits, reference(one, **whole).logits, "the logits")


def _stopping_on_one_rank():
    (model, reference), ids = _pair(), tokens()

    def stop(ids, *_, **__):
        return torch.full(ids.shape[:1], ids.shape[1] >= 22)

    for options in ({"max_new_tokens": 8}, {"max_new_tokens": 8, "num_beams": 2}):
        got = model.generate(ids, stopping_criteria=[stop] if dist.get_rank() == 0 else None, **options)
        assert got.shape[1] == 22 and torch.equal(got, reference.generate(ids, stopping_criteria=[stop], **options))
    assert model.generate(ids, max_new_tokens=8, max_time=1e9 * dist.get_rank()).shape[1] == 20


def test_all_ranks_stop_when_one_does():
    run_ranks(2, _stopping_on_one_rank)


def test_what_cannot_be_sharded_is_refused():
    run_ranks(2, _refusals)


@pytest.mark.parametrize("world", [2, 8, 9, 23])
def test_the_merge_takes_any_number_of_ranks(world):
    outs, lses = torch.randn(world, 2, 3, 5, 7), torch.randn(world, 2, 3, 5)
    lses[1] = -torch.inf  # a rank with no keys
    gathered = torch.cat([outs.flatten(1), lses.flatten(1)], dim=1)
    with mock.patch.object(merge_ranks.transport, "all_gather", return_value=gathered):
        merged = merge_ranks.merge_ranks(gathered[0], outs[0], sinks := torch.randn(5), Grid(), None)
    weights = torch.cat([lses, sinks.expand(1, 2, 3, 5)]).softmax(0)[:-1]
    torch.testing.assert_close(merged, (outs * weights[..., None]).sum(0))
