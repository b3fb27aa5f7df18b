"""Writes docs/models.md from the lists that the surveys check: `python -m tests.model_lists`."""

import re
import textwrap
from pathlib import Path

import diffusers

from cp_kernels.integrations.diffusers.models import MODELS
from cp_kernels.integrations.transformers.surveyed import ON_ROWS
from tests.autoencoders import test_every_autoencoder as every_autoencoder
from tests.autoencoders.catalog import AUTOENCODERS
from tests.diffusers_models.catalog import TRANSFORMERS
from tests.diffusers_models.test_every_model import ALL, PARTLY_SPLIT, WITH_GATHERS
from tests.transformers_models.survey import EXACT, NOT_BUILDABLE, REFUSED, TYPES
from tests.transformers_models.verdicts import VERSION, verdict_on

PAGE = Path(__file__).parent.parent / "docs/models.md"
_KINDS = {"causal": "Causal language models", "image-text": "Image-text models", "masked": "Masked language models"}


def page():
    paragraphs = [
        "# Supported models",
        "`python -m tests.model_lists` generates this page. The tests compare a tiny random model of each type with "
        "its unsharded self, in outputs and gradients. [Other models](own-model.md) work too.",
        *_diffusers(),
        *_transformers(),
    ]
    return "\n\n".join(textwrap.fill(text, 120, break_on_hyphens=False) for text in paragraphs) + "\n"


def _diffusers():
    def listed(names):
        return ", ".join(sorted(re.sub(r"(?<=.)(Transformer)?([123]D)?(Model)?$", "", x, count=1) for x in names))

    names, release = set(ALL), diffusers.__version__.rpartition(".")[0]
    return [
        "## diffusers",
        f"All {len(TRANSFORMERS)} transformers of diffusers {release} are exact, and so are their ControlNets. "
        "Names omit suffixes such as `Transformer2DModel`.",
        f"**By a built-in plan:** {listed(names & set(MODELS))}.",
        f"**On sharded tensors:** {listed(names - set(MODELS) - WITH_GATHERS)}.",
        f"**With gathers inside their blocks, which is slower:** {listed(names & WITH_GATHERS)}.",
        "On 3 ranks, a rank does at most 0.40 of the tiny models' linear and attention FLOPs, except in "
        f"{listed(names & PARTLY_SPLIT)}.",
        f"**Autoencoders:** all {len(AUTOENCODERS)} are exact, and split by rows. Some tensors are gathered in "
        f"{listed(every_autoencoder.WITH_GATHERS)}. Part or all of the work stays whole in "
        f"{listed(every_autoencoder.PARTLY_SPLIT)}.",
    ]


def _transformers():
    yield "## transformers"
    yield (
        f"These are the `model_type`s of transformers {VERSION}. Those marked † run on sharded tensors, which takes "
        "more host time. A type is untested if the survey cannot build a tiny model of it, so "
        "[verify](own-model.md#verifying-a-model) it yourself."
    )
    for kind, names in TYPES.items():
        exact, refused, untested = (
            sorted(name for name in names if verdict_on(kind, name) == verdict)
            for verdict in (EXACT, REFUSED, NOT_BUILDABLE)
        )
        marked = [name if name in ON_ROWS else f"{name}†" for name in exact]
        yield f"### {_KINDS[kind]}"
        for title, group in (("Exact", marked), ("Refused", refused), ("Untested", untested)):
            if group:
                yield f"**{title} ({len(group)}):** {', '.join(group)}."


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
