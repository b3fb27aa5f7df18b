"""transformers' causal convolution and recurrences, for one call of one mixer on this rank's tokens.

Heads are independent, so each rank runs the stock kernels on the whole sequence of its own heads. The convolution is
put off until the recurrence is called, and the two share one exchange to the heads and one back.

A group that several ranks' heads share, such as Mamba's B and C, is sent to each of them. The states do not grow with
the sequence, so for decoding every rank keeps them whole.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cp_kernels.integrations.transformers import compat
from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.head.kept import gather_kept
from cp_kernels.integrations.transformers.hybrid.documents import run_on_documents
from cp_kernels.parallel import transport
from cp_kernels.plan.heads import regular_parts
from cp_kernels.runtime.head_exchange import HeadExchange

_DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
RECURRENCES = (*_DELTA_RULES, "mamba2_scan_forward", "mamba2_chunk_scan")

_CONVOLVE = "causal_conv1d_fn"
_CHANNEL_BLOCK = 8  # the fused convolution takes multiples of this many channels


class _Convolution(NamedTuple):
    x: Tensor  # (batch, this rank's tokens, channels)
    weight: Tensor  # (channels, width)
    bias: Tensor | None
    options: dict[str, Any]
    state_index: int


class _Recurrence(NamedTuple):
    name: str  # of the stock function that `run` calls; empty for a convolution alone
    # From the convolved parts, `extras` and `parameters`, all for some heads, to the output and the last state.
    # It passes its keywords on.
    run: Callable[..., tuple[Tensor, Tensor | None]]
    value: int  # the part that the output is shaped as
    extras: Sequence[Tensor] = ()  # (batch, tokens, heads, ...), which are not convolved
    parameters: Sequence[Tensor | None] = ()  # (heads, ...)
    state_shape: tuple[int, ...] = ()  # of one head
    shares_groups: bool = True  # whether its kernel takes fewer groups than heads


class Recurrences:
    def __init__(self, mixer: nn.Module, stock: dict[str, Any], batch: Batch, cache: Any, has_recurrence: bool) -> None:
        self._mixer, self._stock, self._batch, self._cache = mixer, stock, batch, cache
        self._has_recurrence = has_recurrence
        self._pending: tuple[_Convolution, Tensor] | None = None  # and the placeholder for its output
        self._masks_convolved = False
        self.has_run = False

    def functions(self) -> dict[str, Callable[..., Any]]:
        """By the names of those that they stand for. Older releases call the inner one of each pair."""
        return {
            "apply_mask_to_padding_states": self._mask_padding,
            "causal_conv1d_forward": self._convolve_by,
            "causal_conv1d_fn": self._convolve,
            "mamba2_scan_forward": self._scan_by,
            "mamba2_chunk_scan": self._scan,
            **{name: partial(self._delta_rule, name) for name in _DELTA_RULES},
        }

    def _mask_padding(self, x: Tensor, padding: Tensor | None) -> Tensor:
        if self._pending is None or not x.is_meta:
            return self._stock["apply_mask_to_padding_states"](x, padding)
        self._masks_convolved = padding is not None
        return x

    def _convolve_by(self, conv1d: nn.Conv1d, x: Tensor, cache: Any, layer: int, *args: Any, **kwargs: Any) -> Tensor:
        return self._convolve(x, conv1d.weight.squeeze(1), conv1d.bias, *args[:1], **kwargs)

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **kwargs: Any
    ) -> Tensor:
        """Of (batch, channels, tokens)."""
        options = {"activation": activation} | {name: kwargs[name] for name in ("dilation",) if name in kwargs}
        convolution = _Convolution(x.mT, weight, bias, options, kwargs.get("state_idx", 0))
        if self._has_recurrence:
            # It has no data, so any use of it but the recurrence's fails.
            self._pending = convolution, torch.empty_like(x.mT, device="meta", memory_format=torch.contiguous_format)
            return self._pending[1].mT
        block = math.gcd(x.shape[1], _CHANNEL_BLOCK)
        return (
            self._run(convolution, [(x.shape[1] // block, block)], _Recurrence("", lambda y: (y, None), 0))
            .flatten(2)
            .mT
        )

    def _delta_rule(
        self, name: str, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
    ) -> tuple[Tensor, None]:
        assert self._pending is not None
        (heads, value_dim), key_dim = value.shape[2:], key.shape[3]
        groups = (self._pending[0].x.shape[2] - heads * value_dim) // (2 * key_dim)
        is_repeated = key.shape[2] != groups  # older releases repeat the shared heads first
        convolution = self._take(
            [None if is_repeated else query, None if is_repeated else key, value], groups * key_dim
        )
        options = {name: kwargs[name] for name in ("use_qk_l2norm_in_kernel", "chunk_size") if name in kwargs}

        def run(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **documents: Tensor) -> Any:
            return self._stock[name](
                query, key, value, g=g, beta=beta, output_final_state=self._cache is not None, **options, **documents
            )

        recurrence = _Recurrence(name, run, 2, (g, beta), (), (key_dim, value_dim), shares_groups=not is_repeated)
        return self._run(convolution, [(groups, key_dim), (groups, key_dim), (heads, value_dim)], recurrence), None

    def _scan_by(self, mixer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **_: Any) -> Tensor:
        x, B, C = x.unflatten(2, (mixer.num_heads, -1)), *(y.unflatten(2, (mixer.n_groups, -1)) for y in (B, C))
        options = {"chunk_size": mixer.chunk_size, "dt_softplus": True, "dt_limit": mixer.time_step_limit}
        return self._scan(x, dt, -mixer.A_log.float().exp(), B, C, mixer.D, mixer.dt_bias, **options).flatten(2)

    def _scan(
        self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, **kwargs: Any
    ) -> Tensor:
        convolution = self._take([x, B, C], 0)
        options = {name: kwargs[name] for name in ("chunk_size", "dt_softplus", "dt_limit") if name in kwargs}
        has_cache = self._cache is not None

        def run(
            x: Tensor, B: Tensor, C: Tensor, dt: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor, **documents: Tensor
        ) -> Any:
            scan = self._stock["mamba2_chunk_scan"]
            result = scan(x, dt, A, B, C, D=D, dt_bias=dt_bias, return_final_states=has_cache, **options, **documents)
            return result if has_cache else (result, None)

        recurrence = _Recurrence("mamba2_chunk_scan", run, 0, (dt,), (A, D, dt_bias), (x.shape[3], B.shape[3]))
        return self._run(convolution, [(y.shape[2], y.shape[3]) for y in (x, B, C)], recurrence)

    def _take(self, parts: Sequence[Tensor | None], channels_of_none: int) -> _Convolution:
        """The pending convolution, if the recurrence got its channels in order, with nothing done to them."""
        assert self._pending is not None
        (convolution, placeholder), self._pending, first = self._pending, None, 0
        for part in parts:
            if part is not None and (
                part.untyped_storage() is not placeholder.untyped_storage() or part.storage_offset() != first
            ):
                raise NotImplementedError(
                    f"{type(self._mixer).__name__} changes its tensors between its convolution and its recurrence, "
                    "so the two cannot be split together; run the model without parallelize"
                )
            first += channels_of_none if part is None else part.shape[2:].numel()
        return convolution

    def _run(self, convolution: _Convolution, shapes: list[tuple[int, int]], recurrence: _Recurrence) -> Tensor:
        """`shapes` are the (heads, dim) of the convolution's parts. The result has this rank's tokens of all heads."""
        batch, self.has_run = self._batch, True
        heads, groups = max(count for count, _ in shapes), min(count for count, _ in shapes)
        exchange = HeadExchange(batch.layout, batch.sharding.grid, heads, groups, batch.options.get("ops"))
        own, channels = exchange.own, [count * dim for count, dim in shapes]

        def parts_of(x: Tensor, dim: int) -> list[Tensor]:
            return [part.unflatten(dim, shape) for part, shape in zip(x.split(channels, dim), shapes, strict=True)]

        def own_channels(x: Tensor | None) -> list[Any]:
            if x is None:
                return [None] * len(shapes)
            return [
                part[slice(*(own.query if len(part) == heads else own.kv))].flatten(0, 1) for part in parts_of(x, 0)
            ]

        extras = [x.reshape(*x.shape[:3], -1) for x in recurrence.extras]
        received = exchange.to_heads([*parts_of(convolution.x, 2), *extras])
        weights, biases = own_channels(convolution.weight), own_channels(convolution.bias)
        parameters = [None if x is None else x[slice(*own.query)] for x in recurrence.parameters]
        is_regular = len(regular_parts(own, heads // groups)) == 1 and recurrence.shares_groups

        def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> Tensor:
            def run(x: Tensor, **documents: Tensor) -> tuple[Tensor, None]:
                return self._stock[_CONVOLVE](x.mT, weight, bias, **convolution.options, **documents).mT, None

            y, _ = self._by_document(run, [x.flatten(2)], _CONVOLVE, convolution.options)
            if self._masks_convolved:
                y = self._stock["apply_mask_to_padding_states"](y, batch.padding)
            y = y.unflatten(2, x.shape[2:])
            if count < heads and not is_regular:  # a copy of its group for each head
                y = y.index_select(2, torch.arange(*own.query, device=y.device) // (heads // groups) - own.kv[0])
            return y

        def recur(*tensors: Tensor, **documents: Tensor) -> tuple[Tensor, Tensor | None]:
            return recurrence.run(*tensors, *parameters, **documents)

        out, state = received[recurrence.value], None
        if own.query[0] < own.query[1]:
            parts = list(map(convolve, received, weights, biases, (count for count, _ in shapes)))
            others = zip(received[len(shapes) :], recurrence.extras, strict=True)
            parts += [x.reshape(*x.shape[:3], *like.shape[3:]) for x, like in others]
            out, state = self._by_document(recur, parts, recurrence.name, {}) if recurrence.name else recur(*parts)
        else:  # backward must still reach the exchange here, and DDP waits for every parameter's gradient
            out = out + sum(x.sum() for x in (*received, *weights, *biases, *parameters) if x is not None)
        if self._cache is not None:
            self._store(convolution, state, (heads, *recurrence.state_shape), own.query)
        return exchange.to_tokens(out.to(convolution.x.dtype))

    def _by_document(
        self, run: Callable[..., Any], tensors: Sequence[Tensor], name: str, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the last state of `run`, which calls the stock function of that name with these options."""
        documents = self._batch.documents
        if documents is None or len(documents) == 2:
            return run(*tensors)
        parameters = compat.fused_parameters(self._stock[name], tensors[0].device.type, options)
        return run_on_documents(lambda *each, **marks: run(*each, **marks)[0], tensors, documents, parameters), None

    @torch.no_grad()
    def _store(
        self, convolution: _Convolution, own: Tensor | None, shape: tuple[int, ...], run: tuple[int, int]
    ) -> None:
        """States do not grow with the sequence, so every rank keeps them whole, and decodes as one device would."""
        batch, layer, width = self._batch, self._mixer.layer_idx, convolution.weight.shape[1]
        last = gather_kept(convolution.x, width, batch).mT
        self._cache.update_conv_state(last, layer, state_idx=convolution.state_index, conv_kernel_size=width)
        compat.set_tokens_seen(self._cache.layers[layer], batch.length)
        if self._has_recurrence:
            state = last.new_zeros((batch.rows, *shape), dtype=torch.float32)
            if own is not None:
                state[:, slice(*run)] = own
            transport.all_reduce(state, batch.sharding.grid)
            self._cache.update_recurrent_state(state, layer)
