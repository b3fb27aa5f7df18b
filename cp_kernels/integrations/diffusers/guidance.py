"""`guidance=2`: the conditional and the unconditional pass each run on half of the ranks.

A pipeline that batches the two passes has its batch cut in two. In one that calls the model twice, the second half of
the ranks skips the first call and the first half the second, so the two run side by side. The pipeline's variables
only hint at which it does: a wrong hint costs time. A call that would not be exact on halves runs on all ranks.
"""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from diffusers.hooks import HookRegistry
from torch import Tensor, nn

from cp_kernels.compat import tree_flatten, tree_leaves, tree_unflatten
from cp_kernels.integrations.diffusers import compat, foreign
from cp_kernels.integrations.diffusers.batches import half_of_batch
from cp_kernels.model import weights
from cp_kernels.model.adapter import follow
from cp_kernels.model.compat import argument_names
from cp_kernels.model.inputs import Summary
from cp_kernels.model.pending import Exchange
from cp_kernels.model.state import Parallelism
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches
from cp_kernels.peers.agreement import IN_STEP, gather_objects, require_agreement
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.peers.differences import CALL

# Where a call runs: on one half, with half of its batch on each, or on all ranks.
Place = Literal[0, 1, "batch", "all"]

FLAGS = ("do_true_cfg", "do_classifier_free_guidance")  # the pipelines' names for "this call has guidance"

_LOGGER = logging.getLogger("cp_kernels")
_MIXES_SAMPLES = re.compile("PAG|CrossFrame")  # attention processors that tell the passes by their place in the batch
_MOST_LONE_PASSES = 2
_VALUES = (Tensor, int, float, str, torch.dtype, torch.device, type(None))


def check_pipeline(pipeline: Any) -> None:
    """Raise unless the pipeline has a conditional and an unconditional pass that can run apart."""
    kind = type(pipeline)
    calls = [inspect.unwrap(vars(base)["__call__"]) for base in kind.__mro__ if "__call__" in vars(base)]
    names = {name for call in calls for name in (*call.__code__.co_varnames, *call.__code__.co_cellvars)}
    if hasattr(kind, "do_perturbed_attention_guidance"):
        reason = "its attention processors need all passes in one batch"
    elif "guider" in pipeline.components or any(flag in names or hasattr(kind, flag) for flag in FLAGS):
        return
    else:
        reason = "it has no unconditional pass"
    raise _refusal(pipeline, reason)


def _refusal(pipeline: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(f"guidance=2 cannot serve {type(pipeline).__name__}: {reason}. Leave guidance out")


def _may_hold_state(name: str, value: Any) -> bool:
    """Whether an argument of the model is an object, or a cache made of lists and dicts."""
    is_cache = "cache" in name and isinstance(value, list | dict)
    return is_cache or not all(isinstance(x, _VALUES) for x in tree_leaves(value))


@dataclass
class Halves:
    """A model's setting, and what its guided calls have learnt for later calls of the pipeline."""

    ring: int  # the degrees of one half
    ulysses: int
    forms: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # its output, with 0 for a tensor, by kind of call
    warned: set[str] = field(default_factory=set)


class _Survey:
    """What in a model decides whether it may run on halves. It holds until the model's modules or hooks change."""

    def __init__(self, model: nn.Module) -> None:
        self.hooked = foreign.with_foreign_hooks(model)
        hooks = [hook for module in model.modules() for hook in compat.hooks_on(module).values()]
        processors = [vars(module)["processor"] for module in model.modules() if vars(module).get("processor")]
        self.caches = list(filter(compat.is_stateful, hooks))
        unknown = list(filter(None, [foreign.why_not_skipped(model)]))
        shared = [each for each in self.caches if not compat.keeps_passes_apart(each)]
        mixing = [each for each in hooks if not compat.treats_samples_alike(each)]
        mixing += [each for each in processors if _MIXES_SAMPLES.match(type(each).__name__)]
        self.against_passes = unknown + [f"{type(each).__name__} shares its state between them" for each in shared]
        self.against_batch = unknown + [f"{type(each).__name__} reads the whole batch" for each in mixing]


class Guidance:
    """One model's calls during one call of a pipeline. Each decision is the same on all ranks."""

    def __init__(self, pipeline: Any, component: nn.Module, parallelism: Parallelism, halves: Halves) -> None:
        """`component` is what the pipeline calls: the parallelized model, or a wrapper around it."""
        model, half = parallelism.model(), Grid.of(build_mesh(halves.ring, halves.ulysses, copies=2))
        assert model is not None
        self._pipeline, self._component, self._model = pipeline, component, model
        self._parallelism, self._halves = parallelism, halves
        self._grid, self._half_grid = parallelism.layer_grid, half
        self._own_half = self._grid.rank // half.world
        self._exchange = Exchange(self._grid, compat.execution_device(pipeline), before=self._compare_inputs)
        self._begun: dict[int, Summary] = {}  # the inputs of each half's pass, until their results are exchanged
        self._lone_passes = 0  # in a row, whose result was needed before a second pass had begun
        self._position = 0  # of the next call, among those of a guider's step
        self._places: dict[int, Place] = {}  # of each state of a step cache, which stays where it was made
        self._structure: object = None

    @property
    def awaits_second_pass(self) -> bool:
        return bool(self._begun)

    def settle(self) -> None:
        """Give all ranks the results of the passes that have begun."""
        self._exchange.settle()

    def abandon(self) -> None:
        """After an error, empty the step caches, as the end of the call would have. Each half has its own state."""
        if self._places:
            HookRegistry.check_if_exists_or_initialize(self._model).reset_stateful_hooks()

    def call(self, run: Callable[..., Any], variables: Mapping[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Return `run(*args, **kwargs)`, a call of the model. `variables` are the pipeline's at that line."""
        names = argument_names(self._model)
        inputs = dict(zip(names, args, strict=False)) | kwargs
        first, latents = inputs.get(names[0]) if names else None, variables.get("latents")
        is_batched = isinstance(first, Tensor) and isinstance(latents, Tensor) and len(first) >= 2 * len(latents)
        own_batch = half_of_batch(inputs, first, self._own_half) if is_batched else None  # type: ignore[arg-type]
        wish = self._wish(variables, is_batched)
        if wish != "all" and any(_may_hold_state(name, value) for name, value in inputs.items()):
            wish = "all"
            self.warn("its model takes an object, such as a cache, that a pass may write to")
        place = self._place(wish, own_batch is not None)
        if place == "all" or place in self._begun or (place == "batch" and self._begun):
            self.settle()
        if place == "all":
            return run(*args, **kwargs)
        if place != "batch":
            return self._one_pass(place, lambda: run(*args, **kwargs), inputs)
        assert own_batch is not None
        self._begun[0] = self._begun[1] = self._summary(inputs)
        return self._joined(self._on_own_half(lambda: run(**own_batch)))

    def _wish(self, variables: Mapping[str, Any], is_batched: bool) -> Place:
        """Return where the call would be fastest."""
        guider = getattr(self._pipeline, "guider", None)
        if guider is not None:  # it makes one call for each of a step's conditions
            has_second = self._position + 1 < guider.num_conditions
            self._position = self._position + 1 if has_second else 0
        else:
            has_second = next(
                (variables[flag] for flag in FLAGS if flag in variables), getattr(self._pipeline, FLAGS[1], False)
            )
        if self._begun:
            return 0 if 1 in self._begun else 1
        if is_batched and guider is None:
            return "batch"
        if has_second and self._lone_passes >= _MOST_LONE_PASSES:
            self.warn("the pipeline reads each result before it starts the next pass")
            return "all"
        return 0 if has_second else "all"

    def _place(self, wish: Place, can_cut_batch: bool) -> Place:
        """Return where the call runs. Before a second pass the ranks cannot meet, and the first one's answer holds."""
        if not self._begun:
            follow(self._parallelism, self._model)
            if self._structure is not self._parallelism.transient.structure:
                self._structure, self._survey = self._parallelism.transient.structure, _Survey(self._component)
        state = compat.cache_state(self._survey.caches)
        if not self._begun and wish != "all" and not self._may_halve(wish, can_cut_batch, state):
            wish = "all"
        place = self._places.setdefault(id(state), wish) if self._survey.caches else wish
        if place == "batch" != wish:
            raise NotImplementedError(
                "with guidance=2, each half of the ranks holds this step cache for half of the batch, and now the "
                "pipeline calls the model in another way. Leave guidance out, or disable the cache"
            )
        return place

    def _may_halve(self, wish: Place, can_cut_batch: bool, state: object) -> bool:
        survey, reasons = self._survey, ["gradients are on"] * torch.is_grad_enabled()
        if wish == "batch":
            reasons += survey.against_batch + ["not all inputs can be cut by sample"] * (not can_cut_batch)
        else:
            lacks_context = bool(survey.caches) and state is None
            reasons += survey.against_passes + ["the step cache has no context"] * lacks_context
        own = bool(reasons), weights.fingerprint(self._parallelism, has_gradients=False)[0]
        by_rank = require_agreement(self._grid, {CALL: "a guided step"}, IN_STEP, own)
        if any(objects for objects, _ in by_rank):
            self.warn(reasons[0] if reasons else "another rank's model has code of its own")
            return False
        weights.follow(self._parallelism, [fingerprint for _, fingerprint in by_rank])  # a half compares only its own
        return True

    def warn(self, reason: str) -> None:
        """Say once why the passes do not run on halves."""
        if reason not in self._halves.warned and self._grid.rank == 0:
            name = type(self._pipeline).__name__
            _LOGGER.warning("%s runs both passes of guidance on all ranks, since %s; that is exact", name, reason)
        self._halves.warned.add(reason)

    def _one_pass(self, half: int, run: Callable[[], Any], inputs: dict[str, Any]) -> Any:
        """Run a pass on one half. Return its output, with placeholders until the other half's pass has run too."""
        kind = *sorted(inputs), inputs.get("return_dict")
        self._begun[half] = self._summary(inputs)
        output = self._on_own_half(run) if half == self._own_half else None
        if kind not in self._halves.forms:  # the other half waits this once, to learn what the model returns
            leaves, structure = tree_flatten(output)
            form = tree_unflatten([0 if isinstance(x, Tensor) else x if x is None else 1 for x in leaves], structure)
            require_agreement(self._grid, {CALL: "a first guided pass"}, IN_STEP)
            self._halves.forms[kind] = gather_objects(self._grid, form)[self._ranks_of(half)[0]]
        marks, structure = tree_flatten(self._halves.forms[kind])
        if 1 in marks:
            raise _refusal(self._pipeline, "its model returns more than tensors")
        values = tree_leaves(output) if half == self._own_half else [None] * len(marks)
        owners = self._ranks_of(half)
        results = [
            None if mark is None else self._exchange.add(x, owners) for x, mark in zip(values, marks, strict=True)
        ]
        if len(self._begun) == 2:
            self.settle()
        return tree_unflatten(results, structure)

    def _joined(self, output: Any) -> Any:
        """Return the output for the whole batch, given that for this half's."""
        leaves, structure = tree_flatten(output)
        if not all(x is None or (isinstance(x, Tensor) and x.ndim) for x in leaves):
            raise _refusal(self._pipeline, "its model returns more than tensors")

        def of_both(x: Tensor) -> Tensor:
            parts = [self._exchange.add(x if half == self._own_half else None, self._ranks_of(half)) for half in (0, 1)]
            return torch.cat(parts)

        leaves = [None if x is None else of_both(x) for x in leaves]
        self.settle()
        return tree_unflatten(leaves, structure)

    def _on_own_half(self, run: Callable[[], Any]) -> Any:
        with Patches() as patches:
            patches.set(self._parallelism, "grid", self._half_grid)
            patches.set(self._parallelism.domain, "grid", self._parallelism.layer_grid)
            for path, module in self._survey.hooked.items():
                reason = f"a hook on {path or 'the model'} changes its tensors, and a rank shows it only one pass"
                foreign.refuse_changes(module, patches, str(_refusal(self._pipeline, reason)))
            return run()

    def _ranks_of(self, half: int) -> range:
        return range(half * self._half_grid.world, (half + 1) * self._half_grid.world)

    def _summary(self, inputs: dict[str, Any]) -> Summary:
        return Summary(inputs, weights.attributes(self._parallelism))

    def _compare_inputs(self) -> None:
        """A half has compared only its own ranks' inputs."""
        begun, self._begun, advice = self._begun, {}, self._parallelism.adapter.advice
        self._lone_passes = self._lone_passes + 1 if len(begun) == 1 else 0
        for summary in dict.fromkeys(begun.values()):
            by_rank = require_agreement(self._grid, {CALL: "the end of a guided step"}, IN_STEP, summary.digests)
            summary.require_same(self._grid, by_rank, advice)
