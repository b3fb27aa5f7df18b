"""Summing gradients over the ranks, in messages that overlap the computation.

On a mesh of two dims a bucket is a reduce-scatter over Ulysses, an all-reduce over the ring and an all-gather.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import Transfer

BUCKET_BYTES = 25 << 20  # as DDP's


class Buckets:
    """Sums in flight. A large gradient is summed in place, and at most two buckets hold copies of the others.

    As in DDP, gradients travel in their own dtype, and are scaled first so that fp16 does not overflow. With
    `widens`, 16-bit ones are summed in fp32.
    """

    def __init__(self, grid: Grid, factor: float, widens: bool = False) -> None:
        self._grid, self._factor, self._widens = grid, factor, widens
        self._in_place: list[Transfer] = []
        self._copied: deque[tuple[Transfer, Tensor, list[Tensor]]] = deque()

    @torch.no_grad()
    def send(self, gradients: Sequence[Tensor]) -> None:
        """Start to replace each dense tensor by `factor` times its sum. All ranks pass the same shapes."""
        for bucket in _buckets(gradients):
            dtype = transport.summing_dtype(bucket[0].dtype) if self._widens else bucket[0].dtype
            if len(bucket) == 1 and bucket[0].is_contiguous() and bucket[0].dtype == dtype:
                self._in_place.append(self._start(bucket[0].view(-1)))
                continue
            numel = sum(gradient.numel() for gradient in bucket)
            buffer = self._buffer(numel, dtype, bucket[0].device)
            flat = torch.cat([gradient.reshape(-1) for gradient in bucket], out=buffer[:numel])
            self._copied.append((self._start(flat), buffer, bucket))

    @torch.no_grad()
    def wait(self) -> None:
        while self._copied:
            self._unpack_oldest()
        while self._in_place:
            self._in_place.pop().wait()

    def _start(self, flat: Tensor) -> Transfer:
        return transport.start_all_reduce(flat.mul_(self._factor), self._grid)

    def _buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Reuse the older of the two: on a CPU, touching new pages takes several times as long as the copy."""
        if len(self._copied) == 2:
            spare = self._unpack_oldest()
            if (spare.dtype, spare.device) == (dtype, device) and len(spare) >= numel:
                return spare
            del spare
        full = BUCKET_BYTES // dtype.itemsize
        return torch.empty(max(numel, min(2 * numel, full)), dtype=dtype, device=device)  # room for a larger one

    def _unpack_oldest(self) -> Tensor:
        transfer, buffer, bucket = self._copied.popleft()
        transfer.wait()
        sizes = [gradient.numel() for gradient in bucket]
        for gradient, part in zip(bucket, buffer[: sum(sizes)].split(sizes), strict=True):
            gradient.copy_(part.view_as(gradient))
        return buffer


def _buckets(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group the small tensors by dtype and device, and cut the large ones along their first dim."""
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for gradient in filter(Tensor.numel, gradients):
        if 4 * gradient.nbytes >= BUCKET_BYTES and gradient.ndim:
            yield from ([part] for part in gradient.split(max(1, len(gradient) * BUCKET_BYTES // gradient.nbytes)))
            continue
        bucket, size = filling.get(key := (gradient.dtype, gradient.device), ([], 0))
        if bucket and size + gradient.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        filling[key] = bucket, size + gradient.nbytes
    yield from (bucket for bucket, _ in filling.values())


@torch.no_grad()
def sum_sparse(gradient: Tensor, grid: Grid, factor: float) -> Tensor:
    """Return `factor` times the sum of the ranks' sparse tensors. NCCL cannot reduce those, so they are gathered."""
    gradient = gradient.coalesce()
    own = gradient.indices().T, gradient.values()  # a row for each entry
    counts = transport.all_gather(torch.tensor(len(own[0]), device=gradient.device), grid).tolist()

    def gather(x: Tensor) -> Tensor:
        padded = torch.cat([x, x.new_zeros(max(counts) - len(x), *x.shape[1:])])
        by_rank = transport.all_gather(padded, grid) if max(counts) else padded.expand(grid.world, *padded.shape)
        return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])

    indices, values = map(gather, own)
    return torch.sparse_coo_tensor(indices.T, values * factor, gradient.shape, check_invariants=False).coalesce()
