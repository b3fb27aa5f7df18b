"""From the outputs for this rank's tokens to the unsharded model's."""

from typing import Any

from torch import Tensor, nn

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES
from cp_kernels.integrations.transformers.head.kept import gather_kept
from cp_kernels.integrations.transformers.state import CallState
from cp_kernels.sharded_tensor.steps import to_whole


def decoder_output(name: str, value: Any, call: CallState) -> Any:
    """A hook on the decoder may make the loss of what this returns, so that is watched as the model's outputs are."""
    batch, is_last = call.batch, name == "last_hidden_state"
    if call.tracked and batch is not None and is_last:
        if not (call.local_head or call.kept is not None):
            return call.watch(to_whole(value)) if call.knows_head else value
        value = batch.to_rows(value, 1)
    if is_last and call.kept is not None:
        return call.watch(gather_kept(value, call.kept, batch))
    if batch is None or name in CACHE_NAMES or (isinstance(value, tuple) and not value):
        return value
    if is_last:
        return value if call.local_head else call.watch(batch.gather(value))
    if name in ("hidden_states", "router_logits"):  # with whole router logits, the balancing loss is exact too
        return tree_map_only(Tensor, lambda x: _whole(x, call), value)
    if call.tracked and (name == "pooler_output" or not call.knows_head):
        return value
    raise NotImplementedError(
        f"the model's {name} would cover only this rank's tokens; use cp_kernels.unsharded(model)"
    )


def model_outputs(model: nn.Module, fields: dict[str, Any], call: CallState) -> dict[str, Any]:
    if call.reached_decoder and call.score is not None:
        logits = fields["logits"] if call.local_head or call.batch is None else call.batch.to_rows(fields["logits"], 1)
        return {"logits": call.score(logits, call.labels, call.batch)}
    if call.reached_decoder and call.fused is not None and "loss" in fields:
        return call.fused.whole_outputs({name: x for name, x in fields.items() if name != "logits"}, call.batch)
    if not call.reached_decoder or (call.local_head and call.batch is not None and not call.reached_loss):
        raise NotImplementedError(
            f"{type(model).__name__} does not call its decoder and then its loss_function, as happens with a patched "
            "forward or a fused loss other than TRL's or Liger's; use the stock forward"
        )
    return fields


def _whole(x: Tensor, call: CallState) -> Tensor:
    """`x` is (rows x tokens, features), (rows, tokens, ...), or that after a dim of streams."""
    batch = call.batch
    rows, local = 1 if batch.flattened else batch.rows, batch.sharding.local_length
    has_streams = x.ndim > 3 and x.shape[1:3] in ((rows, local), (batch.rows, batch.length))
    dim = 2 if has_streams and (x.shape[0] != rows or hasattr(call.adapter.decoder_config, "altup_num_inputs")) else 1
    if call.tracked and (x.shape[0] == batch.rows * batch.length if x.ndim == 2 else x.shape[dim] == batch.length):
        return to_whole(x) if call.knows_head else x
    if x.ndim == 2:
        return batch.gather_flat(x)
    return batch.gather(x) if dim == 1 else batch.gather(x.movedim(0, 2)).movedim(2, 0)
