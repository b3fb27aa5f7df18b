"""What the parts of a language model read of the call that they run in."""

from enum import Enum
from typing import Any

from torch import Tensor, nn

from cp_kernels.model.call import ShardedCall
from cp_kernels.model.state import THREAD


class Caching(Enum):
    NONE = 0
    KEPT = 1
    WITHHELD = 2  # asked for, but it cannot be kept


class CallState(ShardedCall):
    """The fields of `call.ModelCall`. This imports nothing of transformers'."""

    def __init__(self, adapter: Any, root: nn.Module, sharded: bool) -> None:
        super().__init__(adapter.parallelism, root, sharded)
        self.adapter, self.caching = adapter, Caching.NONE
        self.starts_outside = False  # the user called a model around the decoder
        self.given_tokens: tuple[Any, ...] = ()  # its input_ids and inputs_embeds, which the ranks have compared
        self.labels: Tensor | None = None
        self.local_head = False  # the head gets only this rank's tokens
        self.deferred: Any = None  # the `Patches` that make it take a chunk at a time
        self.score: Any = None  # `score(logits, labels, batch)` stands for the logits: the keyword `cp_score`
        self.fused: Any = None  # a `FusedHead`
        self.kept: int | Tensor | None = None  # the caller's logits_to_keep, if it drops tokens
        self.batch: Any = None  # a `Batch`, if the tokens were split
        self.is_split = False  # the decoder is running on this rank's tokens
        self.ownership: Any = None  # a `CacheOwnership`, with a sharded cache
        self.decoding: Any = None  # a `Decoding` or a `NextPrompt`, while the decoder runs on that cache
        self.knows_head = True  # the code after the decoder is known. Otherwise it gets sharded tensors.
        self.may_jump = False  # the stock model would not take a jump in the positions for a new document
        self.decoder_as_tuple = False
        self.prefix: Any = None  # the `Prefix` to return in the place of a cache
        self.repeated = 0  # how many of the decoder's tokens are those of an earlier call
        self.reached_decoder = self.reached_loss = False

    def read_cache_options(self, module: Any, inputs: dict[str, Any]) -> None:
        """Set `caching` and `may_jump` from one of the entries' inputs."""
        raise NotImplementedError


def current_call() -> CallState | None:
    """Return the call of a parallelized language model that this thread is in."""
    return THREAD.running.call if isinstance(THREAD.running.call, CallState) else None


def split_batch() -> Any:
    """Return the call's `Batch` while its decoder runs on this rank's tokens, and otherwise None."""
    call = current_call()
    return call.batch if call is not None and call.is_split else None
