"""What programs and scripts can rely on, as JSON.

Run as a script from the root of a release's checkout, with that on PYTHONPATH, it prints that release's interface.
"""

import argparse
import dataclasses
import inspect
import json
import re
import runpy
import sys
import tomllib
from pathlib import Path
from unittest import mock

import torch

import cp_kernels
from cp_kernels.integrations.verify import Report

ROOT = Path(cp_kernels.__file__).parents[1]
MODULES = ("cp_kernels.cli", "bench", "bench.gpu_report", "bench.tune_triton")


def public_objects():
    """The exported functions and classes, `verify`'s report, and the classes' methods and properties, by name."""
    found = {name: getattr(cp_kernels, name) for name in cp_kernels.__all__} | {"Report": Report}
    for name, kind in list(found.items()):
        for attribute in vars(kind) if inspect.isclass(kind) else ():
            value = getattr(kind, attribute)
            if not attribute.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                found[f"{name}.{attribute}"] = getattr(value, "fget", value)
    return found


def signature(function):
    """Without its annotations."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return inspect.Signature(parameters)


def fields(kind):
    return [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]


class _Parsing(BaseException):
    pass


def flags(program):
    """Of a module or an example, which is run until it parses its arguments."""

    def stop(parser, *_):
        raise _Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop), mock.patch.object(sys, "argv", [program]):
        try:
            path = ROOT / program if program.endswith(".py") else ROOT / program.replace(".", "/")
            runpy.run_path(str(path / "__main__.py" if path.is_dir() else path.with_suffix(".py")), run_name="__main__")
        except _Parsing as parsing:
            return dict(_flags_of(parsing.args[0]))
    raise AssertionError(f"{program} parses no arguments")


def _flags_of(parser, prefix=""):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags_of(inner, f"{command} ")
        elif not isinstance(action, argparse._HelpAction):
            described = {"nargs": action.nargs, "required": action.required, "default": action.default}
            described["choices"] = action.choices and list(action.choices)
            for name in action.option_strings or [action.dest]:
                yield prefix + name, json.loads(json.dumps(described, default=str))


def ops():
    """Those that importing the package defines."""
    return sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cp_kernels::"))


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {
        "extras": list(project["optional-dependencies"]),
        "commands": [f"{name} = {function}" for name, function in project["scripts"].items()],
        "make": re.findall(r"^([a-z][\w-]*):", (ROOT / "Makefile").read_text(), re.MULTILINE),
    }


def describe():
    from bench.__main__ import SUITES

    public, op_names = public_objects(), ops()
    examples = [
        f"examples/{path.name}" for path in sorted(ROOT.glob("examples/*.py")) if "argparse" in path.read_text()
    ]
    return {
        "functions": {name: str(signature(value)) for name, value in public.items() if not inspect.isclass(value)},
        "classes": {name: fields(value) for name, value in public.items() if inspect.isclass(value)},
        "programs": {program: flags(program) for program in (*MODULES, *examples)},
        "ops": op_names,
        "suites": list(SUITES),
        "packaging": packaging(),
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
