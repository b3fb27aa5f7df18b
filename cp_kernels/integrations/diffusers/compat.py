"""Everything that relies on diffusers' private API, and on torch's for diffusers' sake.

diffusers is imported inside the functions, since some of them run while it is only partly imported.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi, names_in, refusal

CONSTANTS_MODULE = "diffusers.utils.constants"
DISPATCH_MODULE = "diffusers.models.attention_dispatch"
MODELS_MODULE = "diffusers.models.modeling_utils"

BACKENDS = PrivateApi(
    "diffusers",
    'the "cp_triton" backend',
    names_in(
        DISPATCH_MODULE,
        *(f"AttentionBackendName.{table}" for table in ("_member_map_", "_member_names_", "_value2member_map_")),
        "_AttentionBackendRegistry.register",
        "_AttentionBackendRegistry.set_active_backend",
        "_AttentionBackendRegistry._active_backend",
    ),
)
MODELS = PrivateApi(
    "diffusers",
    "a parallel model",
    (
        *names_in(MODELS_MODULE, "ModelMixin._cp_plan", "ModelMixin._parallel_config"),
        f"{MODELS_MODULE}:ModelMixin.enable_parallelism",
        *names_in("diffusers.models._modeling_parallel", "ContextParallelInput", "ContextParallelOutput"),
        "diffusers.models._modeling_parallel:ContextParallelConfig._mesh",
        *names_in("diffusers.hooks.context_parallel", "ContextParallelSplitHook", "ContextParallelGatherHook"),
        "diffusers.hooks.context_parallel:apply_context_parallel",
        "diffusers.models.attention:AttentionModuleMixin",
        *names_in("diffusers.models.attention_processor", "Attention", "MochiAttention"),
        # Old-style processors lack these two, so one that has them stands for the rest.
        "diffusers.models.transformers.transformer_flux:FluxAttnProcessor._attention_backend",
        "diffusers.models.transformers.transformer_flux:FluxAttnProcessor._parallel_config",
    ),
)
PIPELINES = PrivateApi("diffusers", "a parallel pipeline", instead="parallelize its transformer")
MODULES = PrivateApi("torch", "a parallel diffusers model", ("torch.nn:Module()._modules",))
ASSERTIONS = PrivateApi("torch", "a parallel diffusers model's text mask", ("torch:_assert_async",))
CPU_DEVICE = PrivateApi(
    "torch", "enable_parallelism on a CPU", ("torch._C:_get_accelerator",), instead="call cp_kernels.parallelize"
)

_ACROSS_TOKENS = ("first_block_cache", "sea_cache", "smoothed_energy_guidance_utils")

assert_async = ASSERTIONS.lookup("torch:_assert_async")


def why_not_parallel() -> str | None:
    """Why no model can run on our hooks. Ask before importing the modules that make them."""
    return BACKENDS.why_not() or MODELS.why_not() or MODULES.why_not() or _why_not_hooks()


def _why_not_hooks() -> str | None:
    from diffusers.hooks import HookRegistry

    HookRegistry.check_if_exists_or_initialize(module := nn.Module())
    return MODELS.why_not_on(module, "_diffusers_hook")


# Backends


def hide_default_backend(name: str) -> None:
    """diffusers looks its default up while it is imported, before a backend can be added."""
    constants: Any = sys.modules[CONSTANTS_MODULE]
    if name == getattr(constants, "DIFFUSERS_ATTN_BACKEND", None):
        constants.DIFFUSERS_ATTN_BACKEND = "native"


def add_backend(patches: Patches, name: str, function: Callable[..., Any]) -> None:
    """The names are a closed enum, so the member goes straight into its tables, once nothing else can fail."""
    BACKENDS.require()
    names = sys.modules[DISPATCH_MODULE].AttentionBackendName
    member = str.__new__(names, name)
    member._name_, member._value_ = name.upper(), name
    _registry().register(member, supports_context_parallel=True)(function)
    type.__setattr__(names, member._name_, member)
    names._member_map_[member._name_] = names._value2member_map_[name] = member
    names._member_names_.append(member._name_)

    def remove() -> None:
        del names._member_map_[member._name_], names._value2member_map_[name]
        names._member_names_.remove(member._name_)
        type.__delattr__(names, member._name_)

    patches.on_undo(remove)


def refuse_backend(name: str, reason: str) -> None:
    """From now on that backend raises, if it was ever added."""
    if BACKENDS.why_not() is None and name in list(sys.modules[DISPATCH_MODULE].AttentionBackendName):
        _registry().register(backend_named(name), supports_context_parallel=True)(refusal(reason))


def backend_named(name: str) -> Any:
    from diffusers.models.attention_dispatch import AttentionBackendName

    return AttentionBackendName(name)


def default_backend() -> str:
    return _registry()._active_backend


def set_default_backend(name: str) -> None:
    BACKENDS.require()
    _registry().set_active_backend(backend_named(name))


def _registry() -> Any:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry


# Patches


def after_default_backend_changes(patches: Patches, callback: Callable[[], None]) -> None:
    def set_active_backend(set_default: Callable[[str], None], backend: str) -> None:
        set_default(backend)
        callback()

    patches.wrap(_registry(), "set_active_backend", set_active_backend)


def let_from_pretrained_take_a_bare_config(patches: Patches) -> None:
    """Where diffusers has tensor parallelism, `from_pretrained` reads a field that only a `ParallelConfig` has."""
    from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

    if hasattr(ParallelConfig, "tensor_parallel_config"):
        patches.set(ContextParallelConfig, "tensor_parallel_config", None)


@contextmanager
def cpu_counts_as_a_device() -> Iterator[None]:
    """diffusers takes the rank modulo the number of accelerators, which is a division by zero without one."""
    with Patches() as patches:
        if not torch.accelerator.is_available():
            CPU_DEVICE.require()
            patches.set(torch._C, "_get_accelerator", lambda *_: torch.device("cpu"))
            patches.set(torch.accelerator, "device_count", lambda: 1)
        yield


# Plans and parallel configurations


def plan_entry_types() -> tuple[Any, Any]:
    from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput

    return ContextParallelInput, ContextParallelOutput


def declared_plan(model_or_class: object) -> dict[str, Any] | None:
    return getattr(model_or_class, "_cp_plan", None)


def context_config(config: object) -> Any:
    """The `ContextParallelConfig` that `config` is or holds, or None."""
    from diffusers.models._modeling_parallel import ContextParallelConfig

    return config if isinstance(config, ContextParallelConfig) else getattr(config, "context_parallel_config", None)


def parallel_config(model: Any) -> Any:
    """What diffusers' `enable_parallelism` left on the model, or None."""
    return model._parallel_config


def forget_parallel_config(model: Any) -> None:
    vars(model).pop("_parallel_config", None)


def configure_without_hooks(model: Any, ring: int, ulysses: int, mesh: DeviceMesh) -> None:
    """Run diffusers' own `enable_parallelism` with an empty plan. It hands the configuration to the processors."""
    from diffusers.models._modeling_parallel import ContextParallelConfig

    config = ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses, mesh=mesh)
    with cpu_counts_as_a_device():
        inspect.unwrap(type(model).enable_parallelism)(model, config=config, cp_plan={})


def mesh_of(model: Any) -> DeviceMesh:
    return model._parallel_config.context_parallel_config._mesh


def configured_mesh(config: Any) -> DeviceMesh | None:
    """Of a `ContextParallelConfig`, which may or may not have been set up."""
    return config.mesh if config._mesh is None else config._mesh


def execution_device(pipeline: Any) -> torch.device:
    PIPELINES.require_on(type(pipeline), "_execution_device")
    return pipeline._execution_device


# Attention processors


def takes_a_backend(processor: object) -> bool:
    """An old-style processor does not, and calls SDPA itself."""
    return hasattr(type(processor), "_attention_backend")


def processor_backend(processor: object) -> str | None:
    return getattr(processor, "_attention_backend", None)


def bind_processor(processor: Any, backend: object, config: object) -> None:
    """Set what it passes to `dispatch_attention_fn`. A compiled checkpoint needs that nothing is written in vain."""
    if getattr(type(processor), "_attention_backend", None) == "flex":  # it takes no other, and that one is split too
        backend = type(processor)._attention_backend
    if getattr(processor, "_parallel_config", None) is not config:
        processor._parallel_config = config
    if getattr(processor, "_attention_backend", None) is not backend:
        processor._attention_backend = backend


def unbind_processor(processor: Any, backend: object) -> None:
    for name in ("_parallel_config", "_attention_backend"):
        vars(processor).pop(name, None)
    if backend is not None:
        processor._attention_backend = backend


def is_bound(processor: object, backend: object, config: object) -> bool:
    return getattr(processor, "_parallel_config", None) is config and processor_backend(processor) is backend


# Hooks and wrappers


def hooks_on(module: nn.Module) -> dict[str, Any]:
    """diffusers' hooks on this very module, by name."""
    registry = module.__dict__.get("_diffusers_hook")
    return dict(registry.hooks) if registry else {}


def treats_tokens_alike(hook: Any) -> bool:
    """Whether a hook is one of diffusers' own that neither decides from values nor mixes tokens."""
    home = _home_of(hook)
    return not hook.config.calibrate if home == "mag_cache" else home not in (*_ACROSS_TOKENS, None)


def treats_samples_alike(hook: Any) -> bool:
    """Whether a hook does to half of a batch what it does to those samples in the whole one."""
    return treats_tokens_alike(hook) and _home_of(hook) != "faster_cache"  # which drops the unconditional half


def is_stateful(hook: Any) -> bool:
    PIPELINES.require_on(hook, "_is_stateful")
    return hook._is_stateful


def keeps_passes_apart(hook: Any) -> bool:
    """Whether a step cache has a state for each cache context, and no other."""
    return hasattr(hook, "state_manager") and _home_of(hook) != "sea_cache"  # which may talk to all ranks


def cache_state(hooks: list[Any]) -> object:
    """Return the state of these step caches in the present cache context, or None if they have no such state."""
    try:
        return hooks[0].state_manager.get_state() if hooks and all(map(keeps_passes_apart, hooks)) else None
    except ValueError:  # no context is set
        return None


def _home_of(hook: Any) -> str | None:
    """The file of a hook of diffusers' own."""
    package, _, home = type(hook).__module__.rpartition(".")
    return home if package == "diffusers.hooks" else None


def wrapped_forwards(hook: Any, module: nn.Module) -> list[Callable[..., Any]]:
    """Those that a hook of diffusers' calls, other than the forward of the module's class."""
    found = (getattr(getattr(hook, "fn_ref", None), name, None) for name in ("forward", "original_forward"))
    return [each for each in found if each is not None and getattr(each, "__func__", None) is not type(module).forward]


def weights_on_disk(model: nn.Module) -> dict[int, Callable[[], torch.Tensor]]:
    """As `Host.offloaded`. Group offloading leaves uninitialised tensors in these weights' place."""

    def load(path: str, key: str) -> torch.Tensor:
        from safetensors import safe_open

        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    groups: set[Any] = {getattr(hook, "group", None) for each in model.modules() for hook in hooks_on(each).values()}
    return {
        id(x): partial(load, group.safetensors_file_path, key)
        for group in groups
        if getattr(group, "offload_to_disk_path", None)
        for x, key in group.tensor_to_key.items()
    }


def add_stock_hooks(model: Any, cp_plan: dict[str, Any] | None) -> None:
    from diffusers.hooks.context_parallel import apply_context_parallel

    apply_context_parallel(model, model._parallel_config.context_parallel_config, cp_plan or model._cp_plan)


def remove_stock_hooks(model: nn.Module) -> None:
    from diffusers.hooks.context_parallel import ContextParallelGatherHook, ContextParallelSplitHook

    for module in model.modules():
        for name, hook in hooks_on(module).items():
            if isinstance(hook, ContextParallelSplitHook | ContextParallelGatherHook):
                _remove(module, module._diffusers_hook, name)


def unwrapped(module: nn.Module) -> nn.Module:
    """Inside the wrappers of torch.compile and of torch's activation checkpointing, which take any arguments."""
    inner = module._modules.get("_orig_mod") or module._modules.get("_checkpoint_wrapped_module")
    if inner is not None:
        return unwrapped(inner)
    if type(module).__name__ == "OptimizedModule":
        MODULES.require_on(module, "_orig_mod")
    if type(module).__name__ == "CheckpointWrapper":
        MODULES.require_on(module, "_checkpoint_wrapped_module")
    return module


def _remove(module: nn.Module, registry: Any, name: str) -> None:
    """accelerate's offloading wraps and restores `forward` too, and the registry knows nothing of that."""
    link = registry.hooks[name].fn_ref
    link.pre_forward, link.post_forward = _same_inputs, _same_output  # in case accelerate keeps the wrapper
    outermost = module.forward
    registry.remove_hook(name, recurse=False)
    if getattr(getattr(outermost, "func", None), "__module__", None) != type(registry).__module__:
        module.forward = outermost
    elif getattr(module.forward, "__func__", None) is type(module).forward:
        del module.forward


def _same_inputs(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return args, kwargs


def _same_output(module: nn.Module, output: Any) -> Any:
    return output
