"""An all-gather of a few bytes through a process group's store, for hosts that cannot connect to each other."""

from datetime import timedelta

import torch.distributed as dist


class StoreLink:
    """Has the `all_gather` and `close` of a `sockets.Link`."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        # A wait blocks the other threads that use its connection, so this has its own.
        self._store: dist.Store | None = store.clone()  # type: ignore[attr-defined]
        self._rank, self._size, self._timeout, self._round = rank, size, timeout, 0

    def all_gather(self, own: bytes) -> bytes:
        """Return the ranks' bytes end to end. All give as many."""
        if (store := self._store) is None:
            raise ConnectionError("an earlier exchange was cut short")
        keys = [f"round {self._round} of {rank}" for rank in range(self._size)]
        store.set(keys[self._rank], own)  # type: ignore[arg-type]
        store.wait(keys, self._timeout)
        gathered = b"".join(store.multi_get(keys))
        if self._round:  # all ranks have begun this round, so they have read the last
            store.delete_key(f"round {self._round - 1} of {self._rank}")
        self._round += 1
        return gathered

    def close(self) -> None:
        self._store = None
