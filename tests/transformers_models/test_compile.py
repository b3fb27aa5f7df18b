"""One graph for a parallelized model, forward and backward."""

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from tests.transformers_models.compare import compare_step, padding
from tests.transformers_models.tiny import image_inputs, text_inputs, tiny_pair
from tests.transformers_models.zoo import build_pair, check_logits, check_loss, packed_positions, tokens


def _fullgraph(backend):
    model, reference = build_pair(num_hidden_layers=1)
    model.compile(fullgraph=True, backend=backend)
    ids = tokens()
    check_loss(model, reference, input_ids=ids, labels=ids)
    logits = model(input_ids=ids, labels=ids).logits
    for read in (lambda: logits.argmax(-1), lambda: logits[:, :-1], lambda: torch.softmax(logits, -1)):
        with pytest.raises((AttributeError, NotImplementedError), match="a compiled call with labels keeps no logits"):
            read()
    with pytest.raises(ValueError, match="same whole batch"):
        model(input_ids=ids if dist.get_rank() else ids.flip(1), labels=ids)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fullgraph(backend):
    run_ranks(2, _fullgraph, backend)


def _traced():
    if torch.__version__ < "2.13":
        torch._dynamo.config.capture_dynamic_output_shape_ops = True
    model, reference = build_pair("gpt2", {"ulysses": 2, "grad_reduction": "sum"}, n_layer=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    ids = tokens()
    check_logits(
        compiled, reference, input_ids=ids, attention_mask=(torch.arange(19) < torch.tensor([[19], [4]])).long()
    )
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    check_loss(compiled, reference, input_ids=ids, labels=ids, position_ids=packed_positions([5, 14], [2, 9, 8]))
    with torch.compiler.set_stance("fail_on_recompile"):
        ids = tokens(2, 30)
        check_loss(compiled, reference, input_ids=ids, labels=ids, position_ids=packed_positions([30], [20, 10]))


@pytest.mark.slow
def test_padding_packing_and_checkpointing_trace_once_for_all_lengths():
    run_ranks(2, _traced)


def _packed(options):
    torch._dynamo.config.capture_dynamic_output_shape_ops = options["fullgraph"]
    model, reference = build_pair(num_hidden_layers=1)
    model.compile(**options)
    for positions in (packed_positions([5, 14], [2, 9, 8]), packed_positions([19], [18, 1])):
        check_loss(model, reference, input_ids=tokens(), labels=tokens(), position_ids=positions)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"fullgraph": True}, {"fullgraph": False, "backend": "aot_eager"}])
def test_packed_documents_with_inductor_and_with_a_graph_break(options):
    run_ranks(2, _packed, options)


def _other_kinds(model_type, kind):
    model, reference = tiny_pair(model_type, kind, **({"num_hidden_layers": 2} if kind == "masked" else {}))
    inputs = image_inputs(reference) if kind == "image-text" else text_inputs()
    model.compile(backend="aot_eager")
    for left in (3, 5):
        compare_step(model, reference, **inputs, attention_mask=padding(29, left=left))


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        pytest.param("bert", "masked", marks=pytest.mark.extended),
        pytest.param("nemotron_h", "causal", marks=pytest.mark.slow),
        pytest.param("llama4_text", "causal", marks=pytest.mark.slow),
        pytest.param("gemma3", "image-text", marks=pytest.mark.slow),
    ],
)
def test_encoders_hybrids_chunks_and_images(model_type, kind):
    run_ranks(2, _other_kinds, model_type, kind)
