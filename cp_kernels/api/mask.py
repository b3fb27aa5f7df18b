"""`Mask`: which queries see which keys. `causal`, `window` and `cu_seqlens` narrow the one that a call is given."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cp_kernels.api.validation import describe
from cp_kernels.blocks.contract import Sparsity
from cp_kernels.blocks.sparse import hidden_pairs
from cp_kernels.ops.graphs import refuse_capture
from cp_kernels.plan import expression
from cp_kernels.plan.expression import CHOSEN_HEADER, UNBOUNDED, UNKNOWN
from cp_kernels.plan.mask import Visibility
from cp_kernels.runtime import layouts
from cp_kernels.runtime.layouts import pack_words
from cp_kernels.runtime.options import as_python
from cp_kernels.runtime.spec import MaskSpec

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask
else:
    BlockMask = Any  # importing FlexAttention is slow

WindowSides = tuple[int | None, int | None]


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which queries see which keys, by global position. Only `Mask.blocks` may differ by batch row and head.

    Build one with the methods below, and combine them with `|` (either) and `&` (both). Masks are immutable and
    hashable, and equal when they were built alike. Compiled code takes a new one without recompiling.
    """

    _program: Tensor  # int64, on the CPU, as `plan.expression` describes it
    _states: Tensor | None = None  # of blocks that are chosen on the device. Their term is the program's first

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
            matrix: Bool or integer, and the last blocks may be ragged. The host reads (query blocks, key blocks).
                (batch or 1, heads or 1, query blocks, key blocks) stays on the queries' device, where the kernels
                read it: new values cost no host sync and no new plan.
            size: The tokens in a block, or a pair: for queries, and for keys.

        Returns:
            The block-sparse mask.

        Raises:
            ValueError: The matrix is floating or has other dims, or a size is not a positive int.
        """
        visible, sizes = _read_matrix(matrix), _read_block_size(size)
        if visible.ndim == 2:
            return _joined(_numbers(expression.BLOCKS, *visible.shape, *sizes), pack_words(visible))
        return Mask(_numbers(expression.CHOSEN, UNKNOWN, UNKNOWN, UNKNOWN, *visible.shape[2:], *sizes), visible)

    def dense(self, queries: int, keys: int) -> Tensor:
        """Spell the mask out, to look at it or to pass it to a reference.

        Args:
            queries, keys: The lengths of the whole sequences.

        Returns:
            A bool (queries, keys) matrix on the CPU: True where the query sees the key. If blocks are chosen on the
            device, it has their batch and heads in front.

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
        if self._states is None:
            return torch.from_numpy(visible)
        sparsity = Sparsity(self._states.cpu(), None, *self._program[CHOSEN_HEADER - 2 : CHOSEN_HEADER].tolist())
        positions = (torch.arange(length, device="cpu") for length in (queries, keys))
        return torch.from_numpy(visible) & ~hidden_pairs(sparsity, *positions)

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        return _joined(self._on_host(), other._on_host(), _numbers(expression.OR))

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        if other._states is not None and (self._states is None or other._states.shape[:2] != (1, 1)):
            return _joined(other._program, self._on_host(), _numbers(expression.AND), states=other._states)
        return _joined(self._program, other._on_host(), _numbers(expression.AND), states=self._states)

    def __bool__(self) -> bool:
        """`a and b` would silently be `b` alone."""
        raise TypeError("a Mask has no truth value; combine masks with | and &, and test for one with `is not None`")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self._states is other._states and torch.equal(self._program, other._program)

    def __hash__(self) -> int:
        return hash(layouts.as_bytes(self._program))

    def __repr__(self) -> str:
        return repr(self._expression())

    def __reduce__(self) -> tuple[Any, ...]:
        """A data loader's worker would otherwise send the tensor, and drop its mark for the compiler."""
        return _from_list, (self._program.tolist(), self._states)

    def _expression(self) -> expression.Expression:
        return expression.parse(self._program.tolist())

    def _on_host(self) -> Tensor:
        """Return a program that says all of it. That waits for the device, if it holds the blocks."""
        if self._states is None:
            return self._program
        if self._states.shape[:2] != (1, 1):
            raise ValueError(
                "a Mask.blocks that differs by batch row or head combines only by &, with masks that do not; "
                "combine the matrices before calling Mask.blocks"
            )
        sizes, rest = self._program[CHOSEN_HEADER - 4 : CHOSEN_HEADER], self._program[CHOSEN_HEADER:]
        return torch.cat([_numbers(expression.BLOCKS), sizes, pack_words(self._states[0, 0].cpu()), rest])


MaskLike = Mask | BlockMask


def read_mask(
    causal: bool,
    window: WindowSides | None,
    cu_seqlens: Sequence[int] | Tensor | None,
    mask: MaskLike | None,
    query: Tensor | None = None,
    ring: int = 1,
) -> MaskSpec:
    """Return the mask of a call with this query, on a ring of this size. Without a query, only the planner's part."""
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _read_window(window)
    documents = None if cu_seqlens is None else read_documents(cu_seqlens)
    spec = MaskSpec(left, 0 if causal else right, documents)
    if mask is None:
        return spec
    if not isinstance(mask, Mask):
        program, states, patterns = _read_block_mask(mask, query, ring)
    elif query is None and mask._states is not None and mask._states.shape[:2] == (1, 1):
        program, states, patterns = mask._on_host(), None, None
    else:
        program, states, patterns = mask._program, mask._states, None
    if states is None or query is None:
        return MaskSpec(*spec[:3], program)
    _check_states(states, query)
    return MaskSpec(*spec[:3], program, states, patterns)


def _read_block_mask(mask: BlockMask, query: Tensor | None, ring: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return its program, states and patterns."""
    from cp_kernels.api import block_mask

    if not isinstance(mask, block_mask.BlockMask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; it must be a cp_kernels.Mask or FlexAttention's BlockMask. Pass padding "
            "as key_mask, a matrix of blocks as Mask.blocks(matrix, size), and any other tensor as bias"
        )
    own = mask.kv_indices[(None,) * (4 - mask.kv_indices.ndim)]
    if query is not None:
        _check_states(own, query)
    batch, heads = own.shape[:2] if query is None else (query.shape[0], query.shape[2])
    blocks = block_mask.read_blocks(mask, max(batch, 1), heads, on_host=ring > 1 or query is None)
    sizes = *blocks.states.shape[2:], *block_mask.block_sizes(mask)
    header = _numbers(expression.CHOSEN, *mask.seq_lengths, blocks.checksum, *sizes)
    return header if blocks.needed is None else _joined(header, blocks.needed)._program, *blocks[:2]


def _check_states(states: Tensor, query: Tensor) -> None:
    batch, _, heads, _ = query.shape
    if states.ndim != 4 or states.shape[0] not in (1, batch) or states.shape[1] not in (1, heads):
        raise ValueError(
            f"the mask's blocks are {tuple(states.shape)}; they must start with (batch or 1, heads or 1) = "
            f"({batch}, {heads}), for all of the call's query heads"
        )
    if states.device != query.device:
        raise ValueError(f"the mask's blocks are on {states.device}; they must be on {query.device}, with the queries")


def read_documents(cu_seqlens: Sequence[int] | Tensor) -> Tensor:
    return read_integers("cu_seqlens", cu_seqlens)


def read_integers(name: str, values: Sequence[int] | Tensor) -> Tensor:
    """As a CPU tensor of our own, so that the caller may reuse theirs before backward."""
    needed = "it must be a list or a 1-D tensor of integers"
    if isinstance(values, Tensor):
        if values.ndim != 1 or values.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {describe(values)}; {needed}")
        if values.is_cuda and not torch.compiler.is_compiling():
            refuse_capture(f"{name} on the GPU, which the host must read", "pass a list")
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


def _from_list(program: list[int], states: Tensor | None = None) -> Mask:
    return _joined(_numbers(*program), states=states)


def _joined(*parts: Tensor, states: Tensor | None = None) -> Mask:
    program = torch.cat(parts)
    return Mask(program if torch.compiler.is_compiling() else layouts.as_data(program.numpy()), states)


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
    """Return a copy: bool with two dims on the CPU, or uint8 with four where it was."""
    by_head = isinstance(matrix, Tensor) and matrix.ndim == 4 and not (matrix.is_cpu and matrix.shape[:2] == (1, 1))
    device = matrix.device if isinstance(matrix, Tensor) and by_head else "cpu"
    given = torch.as_tensor(matrix.copy() if isinstance(matrix, np.ndarray) else matrix, device=device)
    if given.is_floating_point() or given.is_complex():  # 0 hides in a matrix of weights, and shows in an additive one
        raise ValueError(f"Mask.blocks got {describe(given)}; the matrix must be bool, True where a block is visible")
    if not torch.compiler.is_compiling() and given.is_cpu and given.is_signed() and (given < 0).any():
        raise ValueError(
            "Mask.blocks got negative numbers, as in an additive mask; the matrix must be bool, or 0 and 1"
        )
    if by_head:
        return given.bool().to(torch.uint8, memory_format=torch.contiguous_format)
    if given.ndim < 2 or any(size != 1 for size in given.shape[:-2]):
        raise ValueError(
            f"Mask.blocks got {describe(given)}; the matrix must be (query blocks, key blocks), or a tensor of "
            "(batch or 1, heads or 1, query blocks, key blocks)"
        )
    return given.reshape(given.shape[-2:]) != 0


def _read_block_size(size: int | tuple[int, int]) -> list[int]:
    sizes = [as_python(side) for side in (size if isinstance(size, (tuple, list)) else (size, size))]
    if len(sizes) != 2 or not all(isinstance(side, (int, torch.SymInt)) and side > 0 for side in sizes):
        raise ValueError(f"Mask.blocks got the size {size!r}; it must be a positive int, or a pair of them")
    return sizes
