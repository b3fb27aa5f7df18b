"""A backward through a parallelized model: who averages each gradient, and when."""

from functools import partial

from torch import Tensor, nn

from cp_kernels.model import buckets, ddp, fsdp, hosts
from cp_kernels.model.autograd import compat as autograd_compat
from cp_kernels.model.buckets import sum_sparse
from cp_kernels.model.coverage import uncovered
from cp_kernels.model.data_parallel import compat as data_parallel_compat
from cp_kernels.model.inputs import digest, local, ranks_apart
from cp_kernels.model.reduction import DENSE, IN_STEP, Reduction
from cp_kernels.model.state import Parallelism, parallelism_of
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches
from cp_kernels.peers import agreement
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.peers.checksums import Pending, sample, sketch
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of
from cp_kernels.runtime.adjoints import sum_ranks

# Of a gradient's norm. Kernels that are not deterministic stay far below it, and other weights or masks far above.
_UPSTREAM_TOLERANCE = 0.05
_ON_ARRIVAL = (
    "which torch.autograd.grad or a hook takes as it arrives, so that every rank's tokens must reach that parameter; "
    "call backward(), and read .grad or step after it"
)


def reach_output(parallelism: Parallelism, call: int, upstream: Tensor | None) -> None:
    """Note that autograd has come to an output of the call `call`. `upstream` is its gradient, if that is whole."""
    backward = parallelism.transient.backward or Backward(parallelism)
    if agreement.is_enabled():
        facts = {CALL: "a model's backward", **backward.facts}
        by_rank = require_agreement(parallelism.grid, facts, IN_STEP, (call, backward.reached))
        if ranks := [rank for rank, each in enumerate(by_rank) if each[0] != by_rank[0][0]]:
            raise agreement.refusal(
                parallelism.grid, f"ranks {ranks} are in the backward of another call than rank 0. {IN_STEP}"
            )
        if any(each[1] != by_rank[0][1] for each in by_rank):
            raise agreement.refusal(
                parallelism.grid,
                "the ranks' tokens reach different parameters, as with experts, but their wrapper needs a gradient "
                "for the same ones on all. Give DDP find_unused_parameters=True, or use FSDP2 or no wrapper",
            )
        if upstream is not None and backward.compares_upstream:
            backward.upstream.append(Pending(sketch(sample(upstream))))


class Backward:
    """One backward through a model, from its first output until autograd ends.

    The ranks' tokens may reach different parameters, at different times. So buckets leave only after an attention,
    where all ranks pass in one order, and hold the gradients that have arrived on all. The rest leave at the end.
    """

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism, self._patches = parallelism, Patches()
        self._peers, self._is_open = peers_of(parallelism.grid), True
        self._parameters: list[Tensor] = []  # those that are reduced in buckets
        self._arrived: set[int] = set()  # since they were last sent
        self._sent: set[int] = set()
        self._late: set[int] = set()  # those whose `.grad` others may write, which wait for the end
        self._reduction = Reduction(parallelism, self._parameters)
        self._defers = parallelism.transient.deferred > 0
        self.upstream: list[Pending] = []  # sketches of the outputs' gradients
        self.compares_upstream = False
        self.facts: dict[str, object] = {"no_sync": self._defers}
        self.reached = 0  # a digest of which parameters it reaches, of those whose wrapper needs the same on all
        parallelism.transient.backward = self
        autograd_compat.after_backward(self._meet, self._finish, self._abandon)
        self._known: set[int] = set()  # the ids of the tensors that have been seen to
        self._reduces = parallelism.grad_reduction == "mean" and not parallelism.transient.keeps_shares
        if self._reduces and (model := parallelism.transient.wrapper() or parallelism.model()) is not None:
            self._claim(model)
        self._unsent_bytes = sum(local(x).nbytes for index, x in enumerate(self._parameters) if index not in self._late)
        if not self._defers and self._peers.channel is not None:
            self._peers.listeners.append(self._send_arrived)

    def adopt(self, tensors: list[Tensor]) -> None:
        """Also average the gradients of those `tensors` that are not the model's parameters."""
        for x in tensors if self._reduces else ():
            if id(x) in self._known or hasattr(x, "device_mesh") or data_parallel_compat.is_in_fsdp1(x):
                continue
            self._known.add(id(x))
            self._reduction.foreign.append(tuple(x.shape))
            if (
                autograd_compat.is_partial_backward()
                or not x.is_leaf
                or autograd_compat.has_gradient_hooks(x, on_node=True)
            ):
                self._reduce_on_arrival(f"a tensor of shape {tuple(x.shape)}", x)
            else:
                self._reduce_in_buckets(x, is_late=True)

    def whole(self, gradient: Tensor) -> Tensor | None:
        """Return the mean of the ranks' `gradient`, or None if they keep their shares."""
        name = f"a tensor of shape {tuple(gradient.shape)}"
        return _mean(self._parallelism.layer_grid, name, gradient) if self._reduces else None

    def _claim(self, model: nn.Module) -> None:
        """Decide who averages each trainable parameter's gradient, and when."""
        grid, links = self._parallelism.grid, ddp.links_of(self._parallelism)
        by_fsdp, is_covered = fsdp.parameters_of(model, grid)
        is_covered |= any(link.spans_mesh for link in links)
        self._defers |= any(link.has_run and link.is_deferred for link in links)
        is_partial, reached = autograd_compat.is_partial_backward(), []
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if others := _of_other_models(model, self._parallelism):
            trainable = {name: parameter for name, parameter in trainable.items() if id(parameter) not in others}
        self._known = by_fsdp | set(map(id, trainable.values()))
        for name, parameter in trainable.items():
            if id(parameter) in by_fsdp:
                continue
            reducer = hosts.reducer_of(parameter)
            link = next((link for link in links if id(parameter) in link.parameters), None)
            if reducer is not None and reducer.stored is not None:
                if is_partial or uncovered(grid, reducer.ranks).world > 1:
                    self._reduce_on_arrival(name, parameter)
                else:
                    is_covered = True
                    reached.append(autograd_compat.will_accumulate(parameter))
            elif autograd_compat.has_gradient_hooks(parameter, on_node=link is None):
                self._reduce_on_arrival(name, parameter)
            elif is_partial:  # torch.autograd.grad never writes `.grad`
                self._reduce_on_arrival(name, parameter)
                if self._parallelism.transient.has_shares:
                    self._reduce_in_buckets(parameter, is_late=True)
            elif link is not None and link.has_run and link.is_whole:
                reached.append(link.finds_unused or autograd_compat.will_accumulate(parameter))
            else:
                self._reduce_in_buckets(parameter, is_late=link is not None or reducer is not None)
        self.compares_upstream, self.reached = bool(trainable) and not is_covered, digest(reached)
        self.facts["the trainable parameters"] = len(trainable), digest(list(trainable))

    def _reduce_on_arrival(self, name: str, parameter: Tensor) -> None:
        """Average its gradient in a hook, for someone who reads or takes that before the backward ends."""
        self._patches.add_hooks(
            autograd_compat.register_first_hook(parameter, partial(_mean, self._parallelism.layer_grid, name))
        )

    def _reduce_in_buckets(self, parameter: Tensor, is_late: bool) -> None:
        self._parameters.append(parameter)
        index = len(self._parameters) - 1
        if is_late:
            self._late.add(index)
        elif not self._defers:
            self._patches.add_hooks(
                parameter.register_hook(partial(self._before_accumulation, index)),
                parameter.register_post_accumulate_grad_hook(lambda _: self._arrived.add(index)),
            )

    def _before_accumulation(self, index: int, _: Tensor) -> None:
        if index in self._sent:  # each reentrant checkpoint that uses it adds to `.grad`
            self._reduction.buckets.wait()

    def _send_arrived(self) -> None:
        if self._unsent_bytes < buckets.BUCKET_BYTES:
            return
        kinds = self._reduction.exchange(self._arrived, "a bucket of gradients")
        ready = {index: DENSE for index in kinds[0] if all(each.get(index) == DENSE for each in kinds)}
        sizes = {index: local(self._parameters[index]).nbytes for index in ready}
        if sum(sizes.values()) >= buckets.BUCKET_BYTES:
            self._reduction.send(ready)
            self._unsent_bytes -= sum(size for index, size in sizes.items() if index not in self._sent)
            self._arrived -= ready.keys()
            self._sent |= ready.keys()

    def _meet(self) -> None:
        """Raise if a rank has failed. DDP is about to wait for its buckets, which such a rank never sends."""
        if any(link.has_run for link in ddp.links_of(self._parallelism)):
            agreement.meet_before(self._parallelism.grid, "the end of DDP's backward")

    def _finish(self) -> None:
        transient, grid = self._parallelism.transient, self._parallelism.grid
        rest = self._arrived | self._late
        if transient.has_shares:
            rest |= set(range(len(self._parameters))) - self._sent
        with self._peers.lock:
            self._reduction.send_rest(() if self._defers else rest, self._sent)
            transient.has_shares = self._defers if self._reduces else transient.has_shares
            self._close()
            if self.upstream and (
                ranks := ranks_apart(grid, [each.read() for each in self.upstream], _UPSTREAM_TOLERANCE)
            ):
                raise ValueError(
                    f"the ranks disagree on the gradient of the model's output (ranks {ranks} against rank 0), so what "
                    "follows the model differs between them: a head's weights, its dropout, or the loss's targets. "
                    "Call torch.manual_seed with one seed before building it, or pass the wrapper to "
                    "cp_kernels.parallelize"
                )

    def _abandon(self) -> None:
        if self._is_open:
            self._parallelism.transient.has_shares = True
            try:
                agreement.report_abandoned(self._parallelism.grid, None)
            finally:
                self._close()

    def _close(self) -> None:
        self._is_open, self._parallelism.transient.backward = False, None
        self._patches.undo()
        if self._send_arrived in self._peers.listeners:
            self._peers.listeners.remove(self._send_arrived)
        self._reduction.buckets.wait()


def _of_other_models(wrapper: nn.Module, parallelism: Parallelism) -> set[int]:
    """Return the ids of the parameters that belong only to other parallelized models, whose backward reduces them."""
    if (own := parallelism.model()) is None or own is wrapper:
        return set()
    others = (part for part in wrapper.modules() if parallelism_of(part) not in (None, parallelism))
    return {id(x) for model in others for x in model.parameters()} - set(map(id, own.parameters()))


def _mean(grid: Grid, name: str, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:  # a custom function gave it none
        return None
    require_agreement(grid, {CALL: f"the gradient of {name}"}, f"That is a gradient {_ON_ARRIVAL}")
    if gradient.is_sparse:
        return sum_sparse(gradient, grid, 1 / grid.world)
    if not hasattr(gradient, "device_mesh"):
        return sum_ranks(gradient / grid.world, grid)
    mean = gradient.clone()
    local(mean).copy_(sum_ranks(local(gradient) / grid.world, grid))
    return mean
