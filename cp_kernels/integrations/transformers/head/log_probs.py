"""`log_probs`: each label's log-probability, without the sequence's logits."""

from typing import Any

from torch import Tensor, nn

from cp_kernels.model.state import Parallelism, parallelized_in


def log_probs(model: nn.Module, **inputs: Any) -> Tensor:
    """The log-probability that a causal language model gives to each next token. Every rank calls this.

    Each rank scores its own tokens, a chunk at a time.

    Args:
        model: A parallelized model of transformers, or a wrapper around one, such as DDP's or PEFT's.
        inputs: The model's whole inputs. `labels` is (batch, tokens), with -100 for a token to ignore. By default it
            is `input_ids`, without what `attention_mask` marks as padding.

    Returns:
        Those of `labels[:, 1:]`: (batch, tokens - 1) in fp32, whole on every rank, with gradients, and 0 where ignored.

    Raises:
        TypeError: The model is not a causal language model.
        ValueError: The model is not parallelized, or the inputs do not say which tokens to score.
    """
    from cp_kernels.integrations.transformers.head.loss import label_log_probs  # imports transformers

    causal_model(model, "log_probs")
    for name in ("shift_labels", "logits_to_keep"):
        if name in inputs:
            raise ValueError(f"log_probs got {name}; pass labels, with -100 for the tokens that need no score")
    tokens, labels, padding = tokens_of(inputs), inputs.get("labels"), inputs.get("attention_mask")
    if labels is None and (ids := inputs.get("input_ids")) is not None:
        labels = ids if padding is None else ids.masked_fill(padding.to(ids.device) == 0, -100)
    if labels is None or tokens is None or labels.shape != tokens.shape[:2]:
        raise ValueError("log_probs needs input_ids or inputs_embeds, and labels of the same (batch, tokens)")
    output = model(**{**inputs, "labels": labels.long(), "return_dict": True, "cp_score": label_log_probs})
    return output["logits"].float()[:, output["logits"].shape[1] - labels.shape[1] + 1 :]  # past a PEFT prompt's tokens


def causal_model(model: nn.Module, caller: str) -> Parallelism:
    """Return the state of the parallelized causal language model in `model`."""
    inner, parallelism = parallelized_in(model, caller)[0]
    if not hasattr(inner, "generate"):
        raise TypeError(f"{caller} got a {type(inner).__name__}; it needs a causal language model")
    return parallelism


def tokens_of(inputs: dict[str, Any]) -> Tensor | None:
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
