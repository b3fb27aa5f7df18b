"""Print what `import cp_kernels` changes in the modules and classes of the host libraries, one name a line."""

import importlib
import importlib.util
import sys

# Whatever registration imports is imported first, since importing a module may itself add to a registry.
MODULES = {
    "torch": ["torch._dynamo", "torch.utils.checkpoint", "torch.distributed.tensor.experimental"],
    "diffusers": ["diffusers.models.modeling_utils", "diffusers.models.attention_dispatch", "diffusers.hooks"],
    "transformers": ["transformers.modeling_utils", "transformers.masking_utils", "transformers.generation.utils"],
}


def namespaces():
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in MODULES and module is not None:
            yield name, module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield f"{name}.{value.__qualname__}", value


def snapshot(owner):
    """Each attribute and, if it is a table, its entries. They are held, so that no id is reused."""
    state = {}
    for name, value in list(vars(owner).items()):
        if issubclass(type(value), dict):
            state[name] = [value, *dict.keys(value), *dict.values(value)]
        else:
            state[name] = [value, *value] if type(value) in (list, set) else [value]
    return state


def main():
    for host, modules in MODULES.items():
        for module in modules if importlib.util.find_spec(host) else ():
            importlib.import_module(module)
    before = [(path, owner, snapshot(owner)) for path, owner in namespaces()]
    importlib.import_module("cp_kernels")
    for path, owner, old in before:
        new = snapshot(owner)
        for name in old.keys() | new.keys():
            is_new_submodule = name not in old and f"{path}.{name}" in sys.modules
            if not is_new_submodule and {*map(id, old.get(name, ()))} != {*map(id, new.get(name, ()))}:
                print(f"{path}.{name}")


if __name__ == "__main__":
    main()
