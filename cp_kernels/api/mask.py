"""`Mask`: which queries see which keys. `causal`, `window` and `cu_seqlens` narrow the one that a call is given."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cp_kernels.api.validation import describe
from cp_kernels.plan import expression
from cp_kernels.plan.expression import UNBOUNDED, WORD_BITS
from cp_kernels.plan.mask import Visibility
from cp_kernels.runtime import layouts
from cp_kernels.runtime.options import as_python
from cp_kernels.runtime.spec import MaskSpec

WindowSides = tuple[int | None, int | None]


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which queries see which keys, by global position, for every batch row and head.

    Build one with the methods below, and combine them with `|` (either) and `&` (both). Masks are immutable and
    hashable, and equal when they were built alike. Compiled code takes a new one without recompiling.
    """

    _program: Tensor  # int64, on the CPU, as `plan.expression` describes it

    @staticmethod
    def causal() -> "Mask":
        """A query sees the keys at or before its position.

        Returns:
            The mask of `causal=True`, to combine with others.
        """
        return Mask.window(None, 0)

    @staticmethod
    def window(left: int | None, right: int | None) -> "Mask":
        """A query sees the keys from `left` before it to `right` after it.

        Args:
            left, right: Numbers of tokens, besides the query's own position. None or -1 is no bound.

        Returns:
            The mask of `window=(left, right)`, to combine with others.

        Raises:
            ValueError: A side is not an int from -1 up, or None.
        """
        return _joined(_numbers(expression.WINDOW, *_read_window((left, right))))

    @staticmethod
    def documents(cu_seqlens: Sequence[int] | Tensor) -> "Mask":
        """A query sees the keys of its own document.

        Args:
            cu_seqlens: The documents' global boundaries, from 0 to the whole length, as a list or a 1-D tensor.

        Returns:
            The mask of `cu_seqlens=`, to combine with others.

        Raises:
            ValueError: The boundaries are not integers that ascend from 0.
        """
        boundaries = read_documents(cu_seqlens)
        return _checked(_joined(_numbers(expression.DOCUMENTS, boundaries.shape[0]), boundaries))

    @staticmethod
    def rectangles(rectangles: Sequence[Sequence[int]] | Tensor) -> "Mask":
        """A query sees a key if some rectangle holds the pair.

        Args:
            rectangles: Each is (q_start, q_stop, k_start, k_stop), half-open. They may overlap or be empty.

        Returns:
            The union of the rectangles.

        Raises:
            ValueError: One is not four integers, or has a start that is negative or past its stop.
        """
        corners = _read_rectangles(rectangles)
        return _checked(_joined(_numbers(expression.RECTANGLES, corners.shape[0] // 4), corners))

    @staticmethod
    def blocks(matrix: Tensor | Sequence[Sequence[bool]], size: int | tuple[int, int]) -> "Mask":
        """The i-th block of queries sees the j-th block of keys where `matrix[i, j]` is true.

        Args:
            matrix: (query blocks, key blocks), bool or integer. The last blocks may be ragged.
            size: The tokens in a block, or a pair: for queries, and for keys.

        Returns:
            The block-sparse mask.

        Raises:
            ValueError: The matrix is floating or has other dims, or a size is not a positive int.
        """
        visible, sizes = _read_matrix(matrix), _read_block_size(size)
        rows, columns = visible.shape
        bits = pad(visible, (0, -columns % WORD_BITS)).reshape(-1, WORD_BITS).long()
        words = (bits << torch.arange(WORD_BITS, device="cpu")).sum(dim=1)
        return _joined(_numbers(expression.BLOCKS, rows, columns, *sizes), words)

    def dense(self, queries: int, keys: int) -> Tensor:
        """Spell the mask out, to look at it or to pass it to a reference.

        Args:
            queries, keys: The lengths of the whole sequences.

        Returns:
            A bool (queries, keys) matrix on the CPU: True where the query sees the key.

        Raises:
            ValueError: The mask does not fit these lengths.
        """
        queries, keys = layouts.read_length("queries", queries), layouts.read_length("keys", keys)
        regions = Visibility().intersected(self._expression()).regions(queries, keys)
        visible = np.zeros((queries, keys), dtype=bool)
        for q_start, q_stop, runs in regions.strips:
            for start, stop in runs:
                visible[q_start:q_stop, start:stop] = True
        for q_start, q_stop, start, stop, lower, upper in regions.bands:
            query, key = np.ogrid[q_start:q_stop, start:stop]
            visible[q_start:q_stop, start:stop] |= (query + lower <= key) & (key <= query + upper)
        return torch.from_numpy(visible)

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        return _joined(self._program, other._program, _numbers(expression.OR))

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        return _joined(self._program, other._program, _numbers(expression.AND))

    def __bool__(self) -> bool:
        """`a and b` would silently be `b` alone."""
        raise TypeError("a Mask has no truth value; combine masks with | and &, and test for one with `is not None`")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and torch.equal(self._program, other._program)

    def __hash__(self) -> int:
        return hash(layouts.as_bytes(self._program))

    def __repr__(self) -> str:
        return repr(self._expression())

    def __reduce__(self) -> tuple[Any, ...]:
        """A data loader's worker would otherwise send the tensor, and drop its mark for the compiler."""
        return _from_list, (self._program.tolist(),)

    def _expression(self) -> expression.Expression:
        return expression.parse(self._program.tolist())


def read_mask(
    causal: bool, window: WindowSides | None, cu_seqlens: Sequence[int] | Tensor | None, mask: Mask | None
) -> MaskSpec:
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; it must be a cp_kernels.Mask. Pass padding as key_mask, a matrix of "
            "blocks as Mask.blocks(matrix, size), and any other tensor as bias"
        )
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _read_window(window)
    documents = None if cu_seqlens is None else read_documents(cu_seqlens)
    return MaskSpec(left, 0 if causal else right, documents, None if mask is None else mask._program)


def read_documents(cu_seqlens: Sequence[int] | Tensor) -> Tensor:
    return read_integers("cu_seqlens", cu_seqlens)


def read_integers(name: str, values: Sequence[int] | Tensor) -> Tensor:
    """As a CPU tensor of our own, so that the caller may reuse theirs before backward."""
    needed = "it must be a list or a 1-D tensor of integers"
    if isinstance(values, Tensor):
        if values.ndim != 1 or values.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {describe(values)}; {needed}")
        return values.to("cpu", torch.int64, copy=True)
    try:
        return _numbers(*[_integer(value) for value in values])
    except TypeError:
        raise ValueError(f"{name} is {values!r:.200}; {needed}") from None


def _integer(value: Any) -> int:
    """`operator.index` would make the compiler specialise on a length."""
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def _numbers(*numbers: int) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _from_list(program: list[int]) -> Mask:
    return _joined(_numbers(*program))


def _joined(*parts: Tensor) -> Mask:
    program = torch.cat(parts)
    return Mask(program if torch.compiler.is_compiling() else layouts.as_data(program.numpy()))


def _checked(mask: Mask) -> Mask:
    """Compiled code cannot read the numbers, and leaves this to the call."""
    if not torch.compiler.is_compiling():
        mask._expression()
    return mask


def _read_window(window: WindowSides) -> tuple[int, int]:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(side is None or (isinstance(side, (int, np.integer)) and side >= -1) for side in window):
        raise ValueError(
            f"window is {window!r}; it must be (left, right), each an int from 0 up, or None or -1 for no bound"
        )
    left, right = (UNBOUNDED if side is None or side == -1 else min(as_python(side), UNBOUNDED) for side in window)
    return left, right


def _read_rectangles(rectangles: Sequence[Sequence[int]] | Tensor) -> Tensor:
    needed = "it must be a list of (q_start, q_stop, k_start, k_stop), or a tensor of shape (n, 4), in integers"
    if isinstance(rectangles, Tensor):
        if rectangles.ndim != 2 or rectangles.shape[1] != 4 or rectangles.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"Mask.rectangles got {describe(rectangles)}; {needed}")
        return rectangles.to("cpu", torch.int64).flatten()
    try:
        return _numbers(
            *[_integer(end) for top, bottom, start, stop in rectangles for end in (top, bottom, start, stop)]
        )
    except (TypeError, ValueError):
        raise ValueError(f"Mask.rectangles got {rectangles!r:.200}; {needed}") from None


def _read_matrix(matrix: Tensor | Sequence[Sequence[bool]]) -> Tensor:
    given = torch.as_tensor(matrix.copy() if isinstance(matrix, np.ndarray) else matrix, device="cpu")
    if given.is_floating_point() or given.is_complex():  # 0 hides in a matrix of weights, and shows in an additive one
        raise ValueError(f"Mask.blocks got {describe(given)}; the matrix must be bool, True where a block is visible")
    if not torch.compiler.is_compiling() and given.is_signed() and (given < 0).any():
        raise ValueError(
            "Mask.blocks got negative numbers, as in an additive mask; the matrix must be bool, or 0 and 1"
        )
    if given.ndim < 2 or any(size != 1 for size in given.shape[:-2]):
        raise ValueError(
            f"Mask.blocks got {describe(given)}; the matrix must be (query blocks, key blocks). A mask is the same "
            "for every batch row and head: make a call for each pattern"
        )
    return given.reshape(given.shape[-2:]) != 0


def _read_block_size(size: int | tuple[int, int]) -> list[int]:
    sizes = [as_python(side) for side in (size if isinstance(size, (tuple, list)) else (size, size))]
    if len(sizes) != 2 or not all(isinstance(side, (int, torch.SymInt)) and side > 0 for side in sizes):
        raise ValueError(f"Mask.blocks got the size {size!r}; it must be a positive int, or a pair of them")
    return sizes
