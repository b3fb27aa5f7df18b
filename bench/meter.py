"""Counting what a call sends and allocates, at torch's dispatcher, so that every library is measured alike."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SENDS_NOTHING = ("recv_", "wait_tensor", "_wrap_tensor_autograd")
_READS_NOTHING = ("new_", "empty", "zeros_like", "_unsafe_view")
_RING_PASSES = {"allreduce_": 2, "_allgather_base_": 1, "_reduce_scatter_base_": 1}


class Meter(TorchDispatchMode):
    """`peak_bytes` is of the tensors made under it, results included. A kernel's own workspace is not seen.

    `made_bytes` adds them all up. `read_bytes` adds up the arguments of torch's kernels, but for the parameters.
    """

    def __init__(self, sees_attention: bool = True) -> None:
        """Unless it `sees_attention`, that counts as one kernel, with its results and no buffers."""
        super().__init__()
        self._sees_attention = sees_attention
        self.collectives = self.sent_bytes = self.peak_bytes = self.made_bytes = self.read_bytes = 0
        self._sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass unwraps itself, and comes back here
        if op.namespace == "cp_kernels" and (self._sees_attention or not op._opname.startswith("attention")):
            with self:  # look inside
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        if "c10d" in op.namespace and op._opname not in _SENDS_NOTHING:
            self.collectives += 1
            self.sent_bytes += _sent_bytes(op._opname, args)
        results = op(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        made = {storage: size for storage, size in _storages(results).items() if storage not in given}
        self.made_bytes += sum(made.values())
        if not op.is_view and not op._opname.startswith(_READS_NOTHING):
            read = tree_leaves(args[1:] if op._opname == "copy_" else args)
            self.read_bytes += sum(x.nbytes for x in read if type(x) is Tensor and not _is_weight(x))
        if made:
            self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()} | made
            self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
        return results


def _is_weight(x: Tensor) -> bool:
    return isinstance(x._base, Parameter)


def _storages(tree: Any) -> dict[StorageWeakRef, int]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if type(leaf) in (Tensor, Parameter)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _sent_bytes(name: str, args: Any) -> int:
    """What leaves this rank."""
    if name == "send":
        return sum(tensor.nbytes for tensor in args[0])
    if name == "all_gather_into_tensor":
        return args[0].nbytes * (args[1] - 1)
    if name in _RING_PASSES:  # a ring of n ranks sends (n - 1) / n of the whole tensor in each pass
        size = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject))).size()
        whole = max(x.nbytes for x in tree_leaves(args) if isinstance(x, Tensor))
        return _RING_PASSES[name] * whole * (size - 1) // size
    if name == "alltoall_base_":
        tensor, splits, group = args[1], args[4], dist.ProcessGroup.unbox(args[2])
    elif name == "all_to_all_single":
        tensor, splits, group = args[0], args[2], args[3]
        group = _resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    else:
        raise NotImplementedError(f"the meter cannot count the bytes of {name}")
    splits = splits or [1] * group.size()
    return tensor.nbytes - tensor.nbytes * splits[group.rank()] // max(sum(splits), 1)
