"""`parallelize` on a pipeline, and the patches that make each of its calls a `PipelineCall`."""

import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from cp_kernels import patches
from cp_kernels.integrations.diffusers import compat, components, switch
from cp_kernels.integrations.diffusers.autoencoder import parallelize_autoencoder
from cp_kernels.integrations.diffusers.guidance import Halves, check_pipeline
from cp_kernels.integrations.diffusers.pipeline_call import PipelineCall
from cp_kernels.model.hosts import Settings
from cp_kernels.model.parallelize import degrees_of_a_half
from cp_kernels.model.state import parallelism_of
from cp_kernels.model.streams import first_ranks_random_state
from cp_kernels.patches import Installer, Patches

MARK = "_cp_pipelines"


class _Thread(threading.local):
    call: PipelineCall | None = None


_thread = _Thread()


def parallelize_pipeline(pipeline: Any, settings: Settings) -> None:
    models, denoisers, halves = components.models_of(pipeline), components.denoisers(pipeline).values(), None
    if settings.guidance == 2:
        check_pipeline(pipeline)
        halves = degrees_of_a_half(settings, *switch.heads_of(models[0]))
        if (settings.ring, settings.ulysses) != (None, None):  # for calls without guidance
            settings = replace(settings, ring=2 * halves[0], ulysses=halves[1])
    autoencoders = components.autoencoders(pipeline)
    for model in (each for each in models if each not in autoencoders):
        switch.parallelize_model(model, settings)
        mark = vars(model).setdefault(MARK, Pipelines())
        mark.add(type(pipeline))
        mark.halves = Halves(*halves) if halves and model in denoisers else None
    first = parallelism_of(models[0])
    assert first is not None
    for model in autoencoders:  # which only some ranks may have loaded
        if (earlier := parallelism_of(model)) is None or earlier.needs_invitation:
            # The options are for the denoiser's attention, whose kernel may not take an autoencoder's wide head.
            parallelize_autoencoder(model, first.grid, settings.grad_reduction, {}).needs_invitation = True


def unmark(model: nn.Module) -> None:
    if (mark := vars(model).pop(MARK, None)) is not None:
        patches.release(mark)


class Pipelines:
    """Marks a parallelized pipeline's model. The ranks make the calls of every pipeline that holds that model together.

    Python looks `__call__` up on the class, so each such pipeline's class is patched. Other instances are as before.
    """

    def __init__(self) -> None:
        self._classes: list[type] = []
        self.halves: Halves | None = None  # with `guidance=2`

    def add(self, kind: type) -> None:
        self._classes += [kind] * (kind not in self._classes)
        patches.install(_watch_new_pipelines, self)
        patches.install(_patch_of(kind), self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._classes, self.halves = [], state["halves"]
        for kind in state["_classes"]:
            self.add(kind)


def _marked(values: Iterable[Any]) -> list[nn.Module]:
    return [part for each in values if isinstance(each, nn.Module) for part in each.modules() if MARK in vars(part)]


def _watch_new_pipelines(patches: Patches) -> None:
    """Every constructor registers its components, also under `from_pipe`."""

    def register_modules(register: Callable[..., None], pipeline: Any, /, **modules: Any) -> None:
        register(pipeline, **modules)
        for model in _marked(modules.values()):
            vars(model)[MARK].add(type(pipeline))

    patches.wrap(DiffusionPipeline, "register_modules", register_modules)


@functools.cache
def _patch_of(kind: type) -> Installer:
    def install(patches: Patches) -> None:
        patches.wrap(kind, "__call__", _call)
        if isinstance(stock := getattr(kind, "interrupt", None), property):
            patches.set(kind, "interrupt", stock.getter(functools.partial(_interrupt, stock)))

    return install


def _interrupt(stock: property, pipeline: Any) -> Any:
    call, here = _thread.call, stock.__get__(pipeline)
    return call.is_interrupted(here) if call is not None and call.pipeline is pipeline else here


def _call(call: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, stock = _thread.call, functools.partial(call, pipeline, *args, **kwargs)
    models = {m: found for m in _marked(vars(pipeline).values()) if (found := parallelism_of(m)) and found.active}
    if not models or (outer is not None and outer.pipeline is pipeline):  # a subclass may call its base
        return stock()
    model, parallelism = next(iter(models.items()))
    with first_ranks_random_state(model, compat.execution_device(pipeline)):
        if not parallelism.connect() or parallelism.grid.world == 1:
            return stock()
        halves = {each: found for each in models if (found := vars(each)[MARK].halves)}
        _thread.call = PipelineCall(pipeline, parallelism, halves)
        try:
            return _thread.call.run(stock)
        finally:
            _thread.call = outer
