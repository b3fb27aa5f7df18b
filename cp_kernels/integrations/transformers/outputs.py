"""From the outputs for this rank's tokens to the unsharded model's."""

from typing import Any

from torch import Tensor, nn

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES
from cp_kernels.integrations.transformers.head.kept import gather_kept
from cp_kernels.integrations.transformers.state import CallState


def decoder_output(name: str, value: Any, call: CallState) -> Any:
    """A hook on the decoder may make the loss of what this returns, so that is watched as the model's outputs are."""
    batch = call.batch
    if name == "last_hidden_state" and call.kept is not None:
        return call.watch(gather_kept(value, call.kept, batch))
    if batch is None or name in CACHE_NAMES or (isinstance(value, tuple) and not value):
        return value
    if name == "last_hidden_state":
        return value if call.local_head else call.watch(batch.gather(value))
    if name == "pooler_output" and call.pooled:
        return call.watch(value)
    if name in ("hidden_states", "router_logits"):  # with whole router logits, the balancing loss is exact too
        return tree_map_only(Tensor, lambda x: _whole(x, batch), value)
    raise NotImplementedError(
        f"the model's {name} would cover only this rank's tokens; use cp_kernels.unsharded(model)"
    )


def model_outputs(model: nn.Module, fields: dict[str, Any], call: CallState) -> dict[str, Any]:
    if call.reached_decoder and call.score is not None:
        return {"logits": call.score(fields["logits"], call.labels, call.batch)}
    if call.reached_decoder and call.fused is not None and "loss" in fields:
        return call.fused.whole_outputs({name: x for name, x in fields.items() if name != "logits"}, call.batch)
    if not call.reached_decoder or (call.local_head and call.batch is not None and not call.reached_loss):
        raise NotImplementedError(
            f"{type(model).__name__} does not call its decoder and then its loss_function, as happens with a patched "
            "forward or a fused loss other than TRL's or Liger's; use the stock forward"
        )
    return {name: value for name, value in fields.items() if not (name == "logits" and call.local_head)}


def _whole(x: Tensor, batch: Batch) -> Tensor:
    if x.ndim == 2:
        return batch.gather_flat(x)
    # Where the layers split, the first one's input may have been recorded whole.
    is_whole = not batch.flattened and batch.sharding.grid.world > 1 and x.shape[1] == batch.length
    return x if is_whole else batch.gather(x)
