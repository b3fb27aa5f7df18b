"""Giving every rank the first rank's weights, as DDP does, and noticing when one rank's have changed."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cp_kernels.model import compat, fsdp, hosts
from cp_kernels.model.broadcast import copy_from_first
from cp_kernels.model.checksums import checksum, to_host
from cp_kernels.model.coverage import overlaps
from cp_kernels.model.inputs import ALONE, digest, local, require_each
from cp_kernels.model.state import Parallelism
from cp_kernels.ops.graphs import WARM_UP, refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.peers.agreement import refusal, require_agreement
from cp_kernels.peers.differences import CALL

_SAME_MODEL = f"Every rank must build the same model. {ALONE}"
_SEED = "call torch.manual_seed with one seed before building the model and its adapters"
_REPLACED = -1  # a fingerprint


class Weight(NamedTuple):
    tensor: Tensor  # as its owner stores it
    is_readable: bool
    is_ours: bool = True  # no wrapper keeps another copy of it
    shard: int = 0


class Record:
    """The weights as they were when the ranks last compared them. It keeps none alive."""

    def __init__(self, parallelism: Parallelism) -> None:
        weights = weights_of(parallelism)
        readable = [weight.tensor for weight in weights.values() if weight.is_readable]
        self._names, self._readable = list(weights), list(map(ref, readable))
        self._shapes, self._writes = [x.shape for x in readable], compat.versions(readable)
        outermost, inside = parallelism.transient.wrapper(), set(parallelism.modules())
        self._outside = (
            [ref(module) for module in outermost.modules() if module not in inside] if outermost is not None else []
        )
        self._all = list(map(ref, self._tensors(parallelism)))

    def fingerprint(self, parallelism: Parallelism) -> int:
        tensors = self._tensors(parallelism)
        if not _are(self._all, tensors):  # offloading and caches replace tensors that are never compared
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


def fingerprint(parallelism: Parallelism) -> int:
    """Return a number that is the same on ranks that have written their weights as often, as an optimizer does."""
    if parallelism.grid.world == 1:
        return 0
    record = parallelism.transient.weights
    return _REPLACED if record is None else record.fingerprint(parallelism)


def follow(parallelism: Parallelism, fingerprints: Sequence[int]) -> None:
    """Compare the weights if a rank has new tensors, or has written more than another. All ranks call this."""
    if _REPLACED in fingerprints or len(set(fingerprints)) > 1:
        refuse_capture("a model's first call, or the first after its weights were replaced", WARM_UP)
        _synchronize(parallelism)


def synchronize(parallelism: Parallelism) -> None:
    """Do what the start of a call does for the weights. All ranks call this."""
    own = fingerprint(parallelism), 0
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


def _synchronize(parallelism: Parallelism) -> None:
    _refuse_other_parallelism(parallelism)
    differing = differing_weights(parallelism)
    if kept_elsewhere := [name for name, weight in differing.items() if not weight.is_ours]:
        raise refusal(
            parallelism.grid,
            f"the ranks' weights differ ({describe_weights(kept_elsewhere)}), and their wrapper keeps copies that "
            f"cannot be replaced. Load them on all ranks, or {_SEED}",
        )
    for weight in differing.values():
        copy_from_first(local(weight.tensor).data, parallelism.grid)
    parallelism.transient.weights = Record(parallelism)
    if differing:
        warnings.warn(
            f"the ranks' weights differ ({describe_weights(list(differing))}), so every rank now has the first "
            f"rank's. To avoid this, load them on all ranks, or {_SEED}",
            stacklevel=2,
        )


def _refuse_other_parallelism(parallelism: Parallelism) -> None:
    """Tensor and expert parallelism need the same tokens on all of their ranks."""
    model = parallelism.model()
    by_fsdp = {
        id(x): compat.fsdp_ranks(group)
        for group in fsdp.groups_of(parallelism.modules())
        for x, _ in compat.fsdp_parameters(group)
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


@torch.no_grad()
def differing_weights(parallelism: Parallelism) -> dict[str, Weight]:
    """Return each weight that all ranks should hold alike, and do not. Every rank calls this."""
    grid, weights = parallelism.grid, weights_of(parallelism)
    if grid.world == 1:
        return {}
    shapes = {f"the shape and dtype of {name}": (tuple(x.shape), x.dtype) for name, (x, *_) in weights.items()}
    digests = require_agreement(grid, {CALL: "a model's first forward"}, _SAME_MODEL, (digest(list(weights)), 0))
    if any(each != digests[0] for each in digests):
        require_each(grid, shapes, _SAME_MODEL)
    if not weights:
        return {}

    readable = {name: local(weight.tensor) for name, weight in weights.items() if weight.is_readable}
    sums = dict(zip(readable, to_host([checksum(x) for x in readable.values()]), strict=True))
    rows = [
        (digest(_place(weight)), digest(shape), int(sums[name])) if name in readable else (-1, 0, 0)
        for (name, weight), shape in zip(weights.items(), shapes.values(), strict=True)
    ]
    by_rank = transport.all_gather(torch.tensor(rows, device="cpu"), grid)
    same_place, same_shape, same_values = (by_rank == by_rank[0]).all(0).unbind(1)
    comparable = same_place & (by_rank[0, :, 0] >= 0)
    for fact, is_wrong in zip(shapes.items(), (comparable & ~same_shape).tolist(), strict=True):
        if is_wrong:
            require_agreement(grid, dict([fact]), _SAME_MODEL)
    differs = (comparable & ~same_values).tolist()
    return {name: weight for (name, weight), is_different in zip(weights.items(), differs, strict=True) if is_different}


def weights_of(parallelism: Parallelism) -> dict[str, Weight]:
    """Return the model's parameters and persistent buffers, and the parameters of the wrapper that was parallelized."""
    model = parallelism.model()
    if model is None:
        return {}
    outermost, inside = parallelism.transient.wrapper() or model, set(model.modules())
    shards = {
        id(x): shard for group in fsdp.groups_of(outermost.modules()) for x, shard in compat.fsdp_parameters(group)
    }
    can_read, ignored = parallelism.adapter.can_read_weights(model), set()
    found = {}
    for prefix, module in outermost.named_modules():
        prefix += "." if prefix else ""
        ignored |= {prefix + name for name in compat.ignored_by_ddp(module)}
        for name, x in compat.own_weights(module, with_buffers=module in inside).items():
            weight = Weight(x, can_read and prefix + name not in ignored)
            if id(x) in shards:
                weight = weight._replace(tensor=shards[id(x)], is_ours=False)
            elif (reducer := hosts.reducer_of(x)) is not None and reducer.stored is not None:
                weight = weight._replace(tensor=reducer.stored, is_ours=False, shard=reducer.shard)
            elif isinstance(x, nn.Parameter) and compat.is_fsdp_managed(module):  # it may be a passing copy
                weight = weight._replace(is_readable=False)
            found[prefix + name] = weight if _is_plain(weight.tensor) else weight._replace(is_readable=False)
    return found


def _is_plain(x: Tensor) -> bool:
    is_dense = x.layout == torch.strided and not (x.is_meta or x.is_quantized)
    return is_dense and (type(x) in (Tensor, nn.Parameter) or type(local(x)) in (Tensor, nn.Parameter))


def _place(weight: Weight) -> list[int]:
    """Which shard of it this rank holds."""
    x: Any = weight.tensor
    if not hasattr(x, "device_mesh"):
        return [weight.shard]
    dims = zip(x.device_mesh.get_coordinate() or (), x.placements, strict=False)
    return [at for at, placement in dims if not placement.is_replicate()]
