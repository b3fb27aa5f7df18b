"""Every model type against its unsharded self. Run as a module, it prints the table for `verdicts.py`."""

import copy
import textwrap
import traceback
import warnings

import torch

import cp_kernels
from cp_kernels.integrations.transformers import architecture
from cp_kernels.model.state import parallelism_of
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.compare import compare_gradients, compare_outputs, compare_step, padding
from tests.transformers_models.tiny import AUTO, image_inputs, text_inputs, tiny_model
from tests.transformers_models.zoo import (
    cache_of,
    packed_positions,
    transformers,
)

EXACT, REFUSED, NOT_BUILDABLE = "exact", "refused", "not buildable"
_NAMES = transformers.models.auto.modeling_auto
TYPES = {
    "causal": list(_NAMES.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": list(_NAMES.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "masked": list(_NAMES.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}


def survey(kind, model_types):
    """On two ranks: each type's verdict and the reason. A wrong result or a crash is the verdict "WRONG"."""
    mesh = make_mesh(ring=2)
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is not among the models")
        return {model_type: _verdict(kind, model_type, mesh) for model_type in model_types}


def _verdict(kind, model_type, mesh):
    reference = None
    try:
        reference = tiny_model(model_type, AUTO[kind])
        inputs = image_inputs(reference) if kind == "image-text" else text_inputs()
        with torch.no_grad():
            reference(**inputs, use_cache=False)
    except Exception as error:
        if reason := _refusal(reference or _full_sized(kind, model_type), mesh):
            return REFUSED, reason
        return NOT_BUILDABLE, repr(error)
    try:
        model = cp_kernels.parallelize(copy.deepcopy(reference), mesh=mesh)
        _compare_training(model, reference, inputs)
        _compare_documents(model, reference)
        return EXACT, "" if kind == "masked" else _compare_decoding(model, reference, inputs)
    except NotImplementedError as error:
        return REFUSED, str(error)
    except Exception:
        return "WRONG", traceback.format_exc()


def _full_sized(kind, model_type):
    try:
        with torch.device("meta"):
            return AUTO[kind].from_config(transformers.AutoConfig.for_model(model_type))
    except Exception:
        return None


def _refusal(model, mesh):
    try:
        if model is not None:
            cp_kernels.parallelize(model, mesh=mesh)
    except NotImplementedError as error:
        return str(error)
    return None


def _compare_training(model, reference, inputs):
    ids = inputs["input_ids"]
    compare_step(model, reference, **inputs, attention_mask=padding(ids.shape[1], left=3))
    # With no mask and no cache, this one takes an image's repeated time positions for documents in 5.17.
    use_cache = reference.config.model_type == "cosmos3_edge"
    try:
        right = reference(**inputs, labels=ids, use_cache=use_cache).loss
    except Exception:  # it has no loss of its own
        return
    if right is None:
        return
    loss = model(**inputs, labels=ids).loss
    compare_outputs(loss, right, "the losses")
    (loss + right).backward()
    compare_gradients(model, reference)


@torch.no_grad()
def _compare_documents(model, reference):
    """Each document gives what it does alone, or else what it does in the unsharded model."""
    ids = text_inputs()["input_ids"]
    lengths = [7, ids.shape[1] - 7]
    inputs = {"input_ids": ids, "position_ids": packed_positions(lengths, lengths), "use_cache": False}
    try:
        right = reference(**inputs).logits
    except Exception:  # it needs its images, or positions of another shape
        return
    logits = model(**inputs).logits
    try:
        is_decoder = hasattr(parallelism_of(model).adapter, "architecture")  # any other runs its stock code
        assert not (is_decoder and architecture.mixers(architecture.decoder_of(reference))), (
            "stock mixers need GPU kernels for this"
        )
        compare_outputs(logits, right, "the packed logits")
    except AssertionError:
        parts = zip(ids.split(lengths, dim=1), inputs["position_ids"].split(lengths, dim=1), strict=True)
        alone = [reference(input_ids=part, position_ids=at, use_cache=False).logits for part, at in parts]
        compare_outputs(logits, torch.cat(alone, dim=1), "the packed logits")


@torch.no_grad()
def _compare_decoding(model, reference, inputs):
    """Why this could not be compared, or nothing."""

    def decode(each):
        output, logits = each(**inputs, use_cache=True), []
        for ids in text_inputs(4)["input_ids"].split([1, 2, 1], dim=1):
            output = each(input_ids=ids, use_cache=True, **cache_of(output))
            logits.append(output.logits)
        return torch.cat(logits, dim=1)

    try:
        right = decode(reference)
    except Exception as error:
        return f"the unsharded model does not decode so: {error!r}"
    compare_outputs(decode(model), right, "the decoded logits")
    return ""


def main():
    for kind, model_types in TYPES.items():
        verdicts = run_ranks(2, survey, kind, model_types, timeout=1800)[0]
        print(f'    "{kind}": {{')
        for verdict in sorted({verdict for verdict, _ in verdicts.values()} - {EXACT}):
            names = " ".join(sorted(name for name in verdicts if verdicts[name][0] == verdict))
            lines = textwrap.wrap(names, 108, break_on_hyphens=False)
            print(f'        "{verdict}": """', *(" " * 12 + line for line in lines), '        """,', sep="\n")
        print("    },")


if __name__ == "__main__":
    main()
