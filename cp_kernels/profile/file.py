"""A profile as JSON. docs/commands.md gives the format. Every version ever written must stay readable."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from cp_kernels.profile.records import Profile

FORMAT, VERSION = "cp-kernels profile", 1
_MOST_BYTES = 1 << 20
_LEAST, _MOST = 1e-12, 1e24  # beyond any rate or time, and far from overflowing in the cost model


def dumps(profile: Profile, environment: Mapping[str, str]) -> str:
    """The environment is for the reader."""
    fields = {name: _as_json(getattr(profile, name)) for name in get_type_hints(Profile)}
    return json.dumps({"format": FORMAT, "version": VERSION, **fields, "environment": environment}, indent=2) + "\n"


def load(path: Path) -> Profile:
    """Raises ValueError, with the first fault and its place in the file."""
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    if len(text) > _MOST_BYTES:
        raise ValueError("it is far larger than any profile")
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError(f'it has no "format": "{FORMAT}"')
    _read(Literal["cp-kernels profile"], data["format"], "format")
    if (version := _field(data, "version", int, "")) > VERSION:
        raise ValueError(f"its version is {version}, and this release of cp-kernels reads up to {VERSION}")
    profile: Profile = _read(Profile, data, "")
    if not profile.machine.devices:
        raise ValueError("machine.devices is empty")
    for index, (ring, ulysses, *_) in enumerate(profile.meshes):
        if ring * ulysses != profile.machine.ranks:
            raise ValueError(f"meshes[{index}] is {ring} x {ulysses}, but machine.ranks is {profile.machine.ranks}")
    return profile


def _as_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _as_json(field) for name, field in value._asdict().items()}
    return list(map(_as_json, value)) if isinstance(value, tuple) else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f'it gives "{repeated[0]}" twice')
    return dict(pairs)


def _field(data: dict[str, Any], name: str, kind: Any, within: str) -> Any:
    place = f"{within}.{name}" if within else name
    if name in data:
        return _read(kind, data[name], place)
    if isinstance(kind, UnionType):  # some tools drop a null
        return None
    raise ValueError(f"{place} is missing")


def _read(kind: Any, value: Any, place: str) -> Any:
    """A value of JSON as the annotated type. Keys that a record lacks are left alone."""
    arguments, is_number = get_args(kind), type(value) in (int, float)
    if isinstance(kind, UnionType):
        return None if value is None else _read(arguments[0], value, place)
    if get_origin(kind) is tuple:
        if isinstance(value, list):
            return tuple(_read(arguments[0], entry, f"{place}[{index}]") for index, entry in enumerate(value))
        expected = "a list"
    elif get_origin(kind) is Literal:
        if isinstance(value, str) and (word := " ".join(value.lower().split())) in arguments:
            return word
        expected = " or ".join(map(json.dumps, arguments))
    elif kind is str:
        if isinstance(value, str) and value.strip():
            return " ".join(value.split())
        expected = "a name"
    elif kind is bool:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif kind is int:
        if is_number and 1 <= value <= _MOST and value == int(value):
            return int(value)
        expected = "a positive whole number"
    elif kind is float:
        if is_number and _LEAST <= value <= _MOST:
            return float(value)
        expected = f"a number from {_LEAST:g} to {_MOST:g}"
    else:
        if isinstance(value, dict):
            return kind(*(_field(value, name, hint, place) for name, hint in get_type_hints(kind).items()))
        expected = "an object"
    unquoted = ", without quotes" if isinstance(value, str) and kind in (bool, int, float) else ""
    raise ValueError(f"{place} is {json.dumps(value, ensure_ascii=False)[:60]}; it must be {expected}{unquoted}")
