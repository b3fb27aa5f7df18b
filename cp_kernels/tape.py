"""Recording the calls that a function makes on tensors, to repeat them without the Python that chose them.

A ring or Ulysses spends most of its host time deciding what to allocate, view, launch and send. For tensors of one
geometry the decisions never change. A tape is the list of the resulting calls: torch's own, which a function mode
sees, and those marked `atomic`, such as a kernel's launch, whose insides run again each time.

A function that reads a tensor's values or address, or uses a tensor that it was not given, gets no tape.
"""

import copy
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast
from weakref import ref

from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_ALIGNMENT = 16  # bytes: all that a kernel may ask of an address
_MOST_TAPES = 8  # of one function. Tensors of further geometries run it as it is.
# What a function may ask of a tensor, since the geometry of its arguments fixes the answer.
_GEOMETRY = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "__len__", "stride", "storage_offset", "is_contiguous"}
    | {"dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "device", "is_cpu", "is_cuda"}
)


class Taped:
    """`function(*tensors)`, recorded at its first call for each geometry of the tensors, and replayed at later ones.

    If a replay raises, and `recovers(error)`, the function itself runs in its place.
    """

    def __init__(self, function: Callable[..., Any], recovers: Callable[[Exception], bool] | None = None) -> None:
        self._function, self._recovers = function, recovers
        self._tapes: dict[object, _Tape | None] = {}

    def __call__(self, *tensors: Tensor | None) -> Any:
        described: list[object] = []
        for x in tensors:
            described += (x,) if x is None else (x.shape, x.stride(), x.storage_offset(), x.data_ptr() % _ALIGNMENT)
        if (tape := self._tapes.get(geometry := tuple(described))) is not None:
            try:
                return tape.replay(tensors)
            except Exception as error:
                if self._recovers is None or not self._recovers(error):
                    raise
        elif geometry not in self._tapes and len(self._tapes) < _MOST_TAPES:
            recorder = _Recorder()
            result, tape = recorder.record(self._function, tensors)
            if not recorder.is_discarded:
                self._tapes[geometry] = tape
            return result
        return self._function(*tensors)


def atomic(function: _Function) -> _Function:
    """Make `function` one step of a tape. It takes no keywords, and its results' geometry follows its arguments'."""

    @wraps(function)
    def step(*arguments: Any) -> Any:
        if _thread.recorder is None:
            return function(*arguments)
        return handle_torch_function(cast(Any, _Atomic(function)), (), *arguments)

    return cast(_Function, step)


def with_atomic(owner: _T, *methods: str) -> _T:
    """Return a copy of `owner` in which these methods are atomic."""
    twin = copy.copy(owner)
    vars(twin).update({name: atomic(getattr(owner, name)) for name in methods})
    return twin


def discard() -> None:
    """Keep no tape of the call that is being recorded, if one is: it has taken a path that the next call will not."""
    if _thread.recorder is not None:
        _thread.recorder.is_discarded = True


class _Thread(threading.local):
    recorder: "_Recorder | None" = None  # None inside a step too


_thread = _Thread()


class _Atomic(NamedTuple):
    function: Callable[..., Any]


class _Step(NamedTuple):
    """Values are named by their slots in one list."""

    function: Callable[..., Any]
    arguments: tuple[int, ...]
    result: int
    packs: bool = False  # the function takes its arguments as one iterable, as `list` does
    last_uses: tuple[int, ...] = ()


class _Tape(NamedTuple):
    slots: list[Any]  # the constants. The arguments come first.
    steps: list[_Step]
    result: int

    def replay(self, tensors: Sequence[Tensor | None]) -> Any:
        slots = self.slots.copy()
        slots[: len(tensors)], read = tensors, slots.__getitem__
        for function, arguments, result, packs, last_uses in self.steps:
            slots[result] = function(map(read, arguments)) if packs else function(*map(read, arguments))
            for slot in last_uses:
                slots[slot] = None
        return slots[self.result]


class _Recorder(TorchFunctionMode):
    """It keeps no tensor alive, so the first call takes no more memory than it would otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self._slots: list[Any] = []
        self._steps: list[_Step] = []
        self._live: dict[int, tuple[int, ref[Any]]] = {}  # the slots of the objects that steps made, by their ids
        self._effects: set[int] = set()  # the results of the steps that must run even if nothing uses those
        self._is_complete, self.is_discarded = True, False

    def record(self, function: Callable[..., _T], tensors: Sequence[Tensor | None]) -> tuple[_T, _Tape | None]:
        given = [None if x is None else x.detach() for x in tensors]  # the next call's query need not be its key
        self._slots += [None] * len(given)
        for slot, x in enumerate(given):
            self._bind(x, slot)
        with self:
            self._is_complete = has_torch_function(given)  # unless modes are switched off
            _thread.recorder = self if self._is_complete else None
            try:
                result = function(*given)
            finally:
                _thread.recorder = None
        slot = self._slot_of(result)
        return result, _Tape(self._slots, self._needed_for(slot), slot) if self._is_complete else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_atomic = isinstance(func, _Atomic)
        function = func.function if is_atomic else func
        _thread.recorder = None
        try:
            result = function(*args, **(kwargs or {}))
        finally:
            _thread.recorder = self
        if not is_atomic and not isinstance(result, Tensor):
            name = getattr(func, "__name__", "")
            if (func.__self__.__name__ if name == "__get__" else name) in _GEOMETRY:
                return result
            self._is_complete &= name == "__setitem__" or _are_tensors(result)
        if kwargs:
            self._is_complete &= all(self._computed(each) is None for each in kwargs.values())
            function = partial(function, **kwargs)
        slot = self._add(function, [self._slot_of(each) for each in args])
        if is_atomic or result is None or self._known(result) is not None:  # an op in place returns its argument
            self._effects.add(slot)
        self._bind(result, slot)
        return result

    def _add(self, function: Callable[..., Any], arguments: list[int], packs: bool = False) -> int:
        self._steps.append(_Step(function, tuple(arguments), self._new_slot(None), packs))
        return self._steps[-1].result

    def _new_slot(self, constant: Any) -> int:
        self._slots.append(constant)
        return len(self._slots) - 1

    def _bind(self, result: Any, slot: int) -> None:
        if isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._bind(part, self._add(operator.itemgetter(index), [slot]))
        elif result is not None:
            with suppress(TypeError):
                self._live[id(result)] = slot, ref(result)
                return
            self._is_complete = False  # a number, say, on which the caller may branch

    def _known(self, value: Any) -> int | None:
        slot, reference = self._live.get(id(value), (None, None))
        return slot if reference is not None and reference() is value else None

    def _slot_of(self, value: Any) -> int:
        return self._new_slot(value) if (slot := self._computed(value)) is None else slot

    def _computed(self, value: Any) -> int | None:
        """Return the slot of a value that steps made, or of a tuple or list that holds one. None for a constant."""
        if not isinstance(value, tuple | list):
            slot = self._known(value)
            self._is_complete &= slot is not None or not isinstance(value, Tensor)
            return slot
        slots = [self._computed(part) for part in value]
        if all(slot is None for slot in slots):
            return None
        parts = [self._new_slot(part) if slot is None else slot for part, slot in zip(value, slots, strict=True)]
        return self._add(list if isinstance(value, list) else partial(tuple.__new__, type(value)), parts, packs=True)

    def _needed_for(self, result: int) -> list[_Step]:
        """Return the steps that the result or an effect needs. Each frees the values that no later one reads."""
        steps, needed = [], {result}
        for step in reversed(self._steps):
            if step.result in needed or step.result in self._effects:
                last_uses = [slot for slot in {*step.arguments, step.result} - needed if self._slots[slot] is None]
                steps.append(_Step(step.function, step.arguments, step.result, step.packs, tuple(last_uses)))
                needed.update(step.arguments)
        return steps[::-1]


def _are_tensors(result: Any) -> bool:
    return isinstance(result, tuple | list) and all(isinstance(part, Tensor) for part in result)
