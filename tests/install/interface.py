"""The package's public objects."""

import dataclasses
import inspect

import cp_kernels
from cp_kernels.model.verify import Report


def public_objects():
    """The exported functions and classes, `verify`'s report, and the classes' methods and properties, by name."""
    found = {name: getattr(cp_kernels, name) for name in cp_kernels.__all__} | {"Report": Report}
    for name, kind in list(found.items()):
        for attribute in vars(kind) if inspect.isclass(kind) else ():
            value = getattr(kind, attribute)
            if not attribute.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                found[f"{name}.{attribute}"] = getattr(value, "fget", value)
    return found


def fields(kind):
    return [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]
