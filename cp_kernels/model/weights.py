"""Giving every rank the first rank's weights, as DDP does, and noticing when one rank's have changed."""

import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cp_kernels.model import compat, fsdp, hosts
from cp_kernels.model.broadcast import copy_from_first
from cp_kernels.model.coverage import overlaps
from cp_kernels.model.data_parallel import compat as data_parallel_compat
from cp_kernels.model.inputs import ALONE, digest, local, require_each
from cp_kernels.model.samples import Samples
from cp_kernels.model.state import Parallelism
from cp_kernels.model.stored import is_plain, plain_parts
from cp_kernels.ops.graphs import WARM_UP, is_capturing, refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.peers.agreement import refusal, require_agreement
from cp_kernels.peers.checksums import Pending, checksum, to_host
from cp_kernels.peers.differences import CALL

_SAME_MODEL = f"Every rank must build the same model. {ALONE}"
_SEED = "call torch.manual_seed with one seed before building the model and its adapters"
_REPLACED = -1  # a fingerprint
_NONE = torch.empty(0, device="cpu")  # stands for weights that are no attribute of their module


class Weight(NamedTuple):
    tensor: Tensor  # as its owner stores it
    is_readable: bool  # `tensor` holds its values
    is_ours: bool = True  # it is a plain tensor, and no wrapper keeps another copy of it
    shard: int = 0
    load: Callable[[], Any] | None = None  # returns its values, if they are kept elsewhere


class Record:
    """The weights as they were when the ranks last compared them. It keeps none alive.

    Args:
        alike: The names of those that all ranks must hold alike.
    """

    def __init__(self, parallelism: Parallelism, alike: Collection[str] = ()) -> None:
        weights = weights_of(parallelism)
        shared = (x for name, (x, is_readable, *_) in weights.items() if is_readable and name in alike)
        self.samples = Samples(x for x in shared if isinstance(x, nn.Parameter) and is_plain(x))
        readable = [weight.tensor for weight in weights.values() if weight.is_readable]
        self._names, self._readable = list(weights), list(map(ref, readable))
        self._shapes, self._writes = [x.shape for x in readable], compat.versions(readable)
        outermost, inside = parallelism.transient.wrapper(), set(parallelism.modules())
        self._outside = (
            [ref(module) for module in outermost.modules() if module not in inside] if outermost is not None else []
        )
        self._all = list(map(ref, self._tensors(parallelism)))

    def writes(self, parallelism: Parallelism) -> int:
        """Return the number of writes to the weights since then, or _REPLACED."""
        tensors = self._tensors(parallelism)
        if not _are(self._all, tensors):  # offloading and caches replace tensors at each call
            weights = weights_of(parallelism)
            if list(weights) != self._names or not _are(
                self._readable, [x for x, is_read, *_ in weights.values() if is_read]
            ):
                return _REPLACED
            self._all = list(map(ref, tensors))
        readable = [x for reference in self._readable if (x := reference()) is not None]
        is_same = [x.shape for x in readable] == self._shapes
        return abs(compat.versions(readable) - self._writes) if is_same else _REPLACED

    def _tensors(self, parallelism: Parallelism) -> list[Tensor]:
        outside = [module for reference in self._outside if (module := reference()) is not None]
        return compat.all_tensors(parallelism.modules() + outside)


def _are(references: list[Any], tensors: list[Tensor]) -> bool:
    return len(references) == len(tensors) and all(map(operator.is_, map(operator.call, references), tensors))


def fingerprint(parallelism: Parallelism, has_gradients: bool) -> tuple[int, list[Pending]]:
    """Return what is the same on ranks whose weights are: a number, and samples of the weights that are on a GPU.

    The number covers how often they were written, and samples of those on the CPU.
    """
    if parallelism.grid.world == 1:
        return 0, []
    record = parallelism.transient.weights
    if (writes := _REPLACED if record is None else record.writes(parallelism)) == _REPLACED or is_capturing():
        return writes, []
    samples = record.samples.take(has_gradients)
    on_host = digest(b"".join(x.numpy().tobytes() for x in samples if x.is_cpu))
    return writes + on_host, [Pending(x) for x in samples if x.is_cuda]


def digest_of(samples: Sequence[Pending]) -> int:
    return digest(b"".join(each.read().numpy().tobytes() for each in samples))


def require_no_drift(parallelism: Parallelism, digests: Sequence[int]) -> None:
    """At a call's end, raise on all ranks if it ran on different weights. `digests` has each rank's `digest_of`."""
    if len(set(digests)) > 1 and (names := _synchronize(parallelism)):
        raise refusal(
            parallelism.grid,
            f"the ranks' weights differed in this call ({describe_weights(names)}). Every rank now has the first "
            "rank's, so it can be made again. Write the same values to the weights on all ranks, from one seed",
        )


def follow(parallelism: Parallelism, fingerprints: Sequence[int]) -> bool:
    """Sync the weights if a rank has new tensors, or the fingerprints differ. Return whether so. All ranks call it."""
    if _REPLACED in fingerprints or len(set(fingerprints)) > 1:
        refuse_capture("a model's first call, or the first after its weights were replaced", WARM_UP)
        if names := _synchronize(parallelism):
            warnings.warn(
                f"the ranks' weights differ ({describe_weights(names)}), so every rank now has the first "
                f"rank's. To avoid this, load them on all ranks, or {_SEED}",
                stacklevel=1,
            )
        return True
    return False


def synchronize(parallelism: Parallelism) -> None:
    """Do what the start of a call does for the weights. All ranks call this."""
    own = fingerprint(parallelism, has_gradients=False)[0], 0
    by_rank = require_agreement(parallelism.grid, {CALL: "a comparison of weights"}, _SAME_MODEL, own)
    follow(parallelism, [each for each, _ in by_rank])


def attributes(parallelism: Parallelism) -> dict[str, object]:
    """Return the modules' attributes that the hosts want compared, such as an adapter's scale."""
    names, found = frozenset().union(*(host.attributes for host in hosts.HOSTS)), {}
    for path, module in zip(parallelism.transient.paths, parallelism.modules(), strict=False):
        for name in () if vars(module).keys().isdisjoint(names) else sorted(names & vars(module).keys()):
            value = vars(module)[name]
            if isinstance(value, dict):  # scaling and unscaling on one rank may round
                value = {key: f"{x:.6g}" if isinstance(x, float) else x for key, x in value.items()}
            if not isinstance(value, Tensor):
                found[f"{path}.{name}"] = value
    return found


def describe_weights(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _synchronize(parallelism: Parallelism) -> list[str]:
    """Give every rank the first rank's weights, and return the names of those that differed."""
    parallelism.transient.weights = None  # after an error, the next call compares them again
    _refuse_other_parallelism(parallelism)
    alike, differing = _compare(parallelism)
    if kept_elsewhere := [name for name, weight in differing.items() if not weight.is_ours]:
        raise refusal(
            parallelism.grid,
            f"the ranks' weights differ ({describe_weights(kept_elsewhere)}), and their wrapper keeps copies that "
            f"cannot be replaced, or they are quantized or offloaded. Load them on all ranks, or {_SEED}",
        )
    for weight in differing.values():
        copy_from_first(local(weight.tensor).data, parallelism.grid)
    parallelism.transient.weights = Record(parallelism, alike)
    return list(differing)


def _refuse_other_parallelism(parallelism: Parallelism) -> None:
    """Raise if tensor or expert parallelism spans ranks that hold different tokens."""
    model = parallelism.model()
    by_fsdp = {
        id(x): data_parallel_compat.fsdp_ranks(group)
        for group in fsdp.groups_of(parallelism.modules())
        for x, _ in data_parallel_compat.fsdp_parameters(group)
    }
    for name, parameter in model.named_parameters() if model is not None else ():
        mesh: Any = getattr(parameter, "device_mesh", None)
        for group in () if mesh is None else mesh.get_all_groups():
            ranks = set(dist.get_process_group_ranks(group))
            if overlaps(parallelism.grid, ranks) and not ranks <= by_fsdp.get(id(parameter), set()):
                raise ValueError(
                    f"{name} is split by tensor or expert parallelism over ranks {sorted(ranks)}, which hold different "
                    'tokens here. Use one mesh with a dim for each, such as ("ring", "tensor")'
                )


def differing_weights(parallelism: Parallelism) -> list[str]:
    """Return the names of the weights that all ranks should hold alike, and do not. Every rank calls this."""
    return list(_compare(parallelism)[1])


@torch.no_grad()
def _compare(parallelism: Parallelism) -> tuple[set[str], dict[str, Weight]]:
    """Return the names of the weights that all ranks should hold alike and can read, and those of them that differ."""
    grid, weights = parallelism.grid, weights_of(parallelism)
    if grid.world == 1:
        return set(), {}
    shapes = {f"the shape and dtype of {name}": (tuple(x.shape), x.dtype) for name, (x, *_) in weights.items()}
    digests = require_agreement(grid, {CALL: "a model's first forward"}, _SAME_MODEL, (digest(list(weights)), 0))
    if any(each != digests[0] for each in digests):
        require_each(grid, shapes, _SAME_MODEL)
    if not weights:
        return set(), {}

    readable = {name: weight for name, weight in weights.items() if weight.is_readable or weight.load is not None}
    sums = dict(zip(readable, to_host([_checksum(weight) for weight in readable.values()]), strict=True))
    rows = [
        (digest(_place(weight)), digest(shape), int(sums[name]), weight.is_ours, weight.is_readable)
        if name in readable
        else (-1, 0, 0, 0, 0)
        for (name, weight), shape in zip(weights.items(), shapes.values(), strict=True)
    ]
    by_rank = transport.all_gather(torch.tensor(rows, device="cpu"), grid)
    same_place, same_shape, same_values = (by_rank == by_rank[0]).all(0)[:, :3].unbind(1)
    is_ours, is_readable = by_rank[..., 3:].all(0).unbind(1)  # a rank may be the only one that offloads
    comparable = same_place & (by_rank[0, :, 0] >= 0)
    for fact, is_wrong in zip(shapes.items(), (comparable & ~same_shape).tolist(), strict=True):
        if is_wrong:
            require_agreement(grid, dict([fact]), _SAME_MODEL)
    differs = zip(weights.items(), (comparable & ~same_values).tolist(), is_ours.tolist(), strict=True)
    differing = {name: weight._replace(is_ours=ours) for (name, weight), is_different, ours in differs if is_different}
    return set(compress(weights, (comparable & is_readable).tolist())), differing


def _checksum(weight: Weight) -> Tensor:
    """Return an int64 on the weight's device. An offloaded weight is loaded only for as long as this takes."""
    parts = plain_parts(weight.tensor if weight.load is None else weight.load())
    total, *rest = [checksum(x) for x in parts] or [torch.tensor(0, device="cpu")]
    for each in rest:
        total = 3 * total + each.to(total.device)
    return total


def weights_of(parallelism: Parallelism) -> dict[str, Weight]:
    """Return the model's parameters and persistent buffers, and the parameters of the wrapper that was parallelized."""
    model = parallelism.model()
    if model is None:
        return {}
    outermost, inside = parallelism.transient.wrapper() or model, set(model.modules())
    shards = {
        id(x): shard
        for group in fsdp.groups_of(outermost.modules())
        for x, shard in data_parallel_compat.fsdp_parameters(group)
    }
    offloaded = {key: load for host in hosts.HOSTS for key, load in host.offloaded(model).items()}
    found, ignored = {}, set()
    for prefix, module in outermost.named_modules():
        prefix += "." if prefix else ""
        ignored |= {prefix + name for name in data_parallel_compat.ignored_by_ddp(module)}
        for name, x in compat.own_weights(module, with_buffers=module in inside).items():
            weight = Weight(x, is_readable=True)
            if id(x) in shards:
                weight = weight._replace(tensor=shards[id(x)], is_ours=False)
            elif (reducer := hosts.reducer_of(x)) is not None and reducer.stored is not None:
                weight = weight._replace(tensor=reducer.stored, is_ours=False, shard=reducer.shard)
            elif isinstance(x, nn.Parameter) and data_parallel_compat.is_fsdp_managed(
                module
            ):  # it may be a passing copy
                weight = weight._replace(is_readable=False)
            elif id(x) in offloaded:
                weight = Weight(x, is_readable=False, is_ours=False, load=offloaded[id(x)])
            if not is_plain(weight.tensor):
                weight = weight._replace(is_readable=weight.is_readable and not weight.tensor.is_meta, is_ours=False)
            found[prefix + name] = Weight(x, is_readable=False) if prefix + name in ignored else weight
        if module in inside and compat.has_packed_state(module):
            found[prefix + "state_dict()"] = Weight(_NONE, False, False, load=partial(compat.packed_state, module))
    return found


def _place(weight: Weight) -> list[int]:
    """Return which shard of it this rank holds."""
    x: Any = weight.tensor
    if not hasattr(x, "device_mesh"):
        return [weight.shard]
    dims = zip(x.device_mesh.get_coordinate() or (), x.placements, strict=False)
    return [at for at, placement in dims if not placement.is_replicate()]
