"""A language model and a diffusion transformer, for other people's code to act on."""

import torch

from tests.diffusers_models import zoo
from tests.transformers_models.zoo import build, tokens

LLAMA = "llama"


def make(name):
    return build() if name == LLAMA else zoo.build(name)


def inputs_of(name, seed=1):
    return {"input_ids": tokens(seed=seed), "use_cache": False} if name == LLAMA else zoo.inputs_for(name, seed=seed)


def blocks_of(model):
    model = getattr(model, "model", model)
    return next(getattr(model, name) for name in ("layers", "transformer_blocks", "blocks") if hasattr(model, name))


def hidden_in(output):
    return output[-1] if isinstance(output, tuple) else output


@torch.no_grad()
def denoise(name, model):
    """Only the first tokens move, so that a rank that looked at its own alone would decide otherwise."""
    inputs, outputs = inputs_of(name), {}
    for index in range(6):
        latents = inputs["hidden_states"].clone()
        (latents[:, :, :, :2] if latents.ndim > 3 else latents[:, :5]).add_(0.15 * index)
        outputs[f"step {index}"] = model(**inputs | {"hidden_states": latents})[0]
    return outputs
