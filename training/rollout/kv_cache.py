"""The decoder's keys and values: one slot per answer in progress, allocated once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from data_utils.batching import Segment
from training.models.attention import PackedAttention
from training.models.kernels import native
from training.models.kernels.build import has_kernels
from training.models.reach import Reach
from training.models.row_attention import AttentionRule, RowAttention, additive, explicit_attention

_CALL_COST = 400  # what one more attention call costs on a CPU, in cached positions that it could have read


class KVCache:
    """With `is_native`, our CPU kernel reads it: each slot as far as it goes, and no further."""

    def __init__(self, slots: int, capacity: int, is_native: bool = False) -> None:
        self.is_native = is_native
        self.slots = slots
        self.capacity = capacity
        self._layers: list[tuple[Tensor, Tensor]] = []

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for layer in self._layers for states in layer)

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's [slots, heads, capacity, dim] keys and values. Their shape is learnt from the first pass."""
        if index == len(self._layers):
            # Zeros, because masking does not undo a NaN left in unwritten memory.
            keys, values = (
                states.new_zeros(self.slots, states.shape[1], self.capacity, states.shape[2]) for states in (key, value)
            )
            self._layers.append((keys, values))
        return self._layers[index]

    def move(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` positions of one slot to another."""
        for layer in self._layers:
            for states in layer:
                states[target, :, :length] = states[source, :, :length]

    def copy_out(self, slot: int, length: int) -> list[Tensor]:
        """A slot's first positions: each layer's keys and values, [heads, length, dim]."""
        return [states[slot, :, :length].clone() for layer in self._layers for states in layer]

    def copy_in(self, slot: int, copied: Sequence[Tensor]) -> None:
        """The reverse of `copy_out`, into any slot."""
        for states, own in zip((states for layer in self._layers for states in layer), copied, strict=True):
            states[slot, :, : own.shape[1]] = own


class Span(NamedTuple):
    """Neighbouring slots whose attention is one call."""

    slots: slice
    width: int
    earliest: int = 0  # no new token of theirs has a lower position


@dataclass
class CachedAttention:
    """One pass of the decoder: a new token for each slot of `spans`, then whole prompts for the next ones."""

    cache: KVCache
    slots: Tensor  # [tokens]; with `positions`, where each goes in the cache
    positions: Tensor
    spans: Sequence[Span]
    prefill: PackedAttention | None = None
    wanted: Tensor | None = None
    _layer: int = 0
    _masks: dict[Reach, list[Tensor]] = field(default_factory=dict)
    _seen: dict[Reach, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls, cache: KVCache, cached_lengths: Sequence[int], prompt_lengths: Sequence[int], device: torch.device
    ) -> "CachedAttention":
        """With prompts, only each slot's last token is wanted."""
        positions = torch.cat([torch.tensor(cached_lengths, dtype=torch.long), *map(torch.arange, prompt_lengths)])
        tokens_per_slot = torch.tensor([1] * len(cached_lengths) + list(prompt_lengths))
        slots = torch.repeat_interleave(tokens_per_slot)
        spans = _spans([length + 1 for length in cached_lengths], _CALL_COST if device.type == "cpu" else torch.inf)
        if not prompt_lengths:
            return cls(cache, slots.to(device), positions.to(device), spans)
        prefill = PackedAttention([Segment(length) for length in prompt_lengths], device)
        last_tokens = tokens_per_slot.cumsum(0) - 1
        return cls(cache, slots.to(device), positions.to(device), spans, prefill, last_tokens.to(device))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        keys, values = self.cache.layer(self._layer, key, value)
        self._layer += 1
        rows = self.spans[-1].slots.stop if self.spans else 0
        is_plain = keys.dtype == values.dtype and not rule.softcap and rule.sinks is None
        if self.cache.is_native and is_plain and has_kernels(keys):
            return self._natively((query, key, value), (keys, values), rows, rule)
        keys[self.slots, :, self.positions] = key
        values[self.slots, :, self.positions] = value
        outputs = list(self._by_span(query, keys, values, rule))
        if self.prefill:
            outputs.append(self.prefill(query[rows:], key[rows:], value[rows:], rule))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _by_span(self, query: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule) -> Iterator[Tensor]:
        if rule.reach not in self._masks:
            self._masks[rule.reach] = [self._mask(span, rule.reach, query.dtype) for span in self.spans]
        for (slots, width, _), mask in zip(self.spans, self._masks[rule.reach], strict=True):
            seen = slice(width - mask.shape[3], width)
            yield _one_token_each(query[slots], keys[slots, :, seen], values[slots, :, seen], mask, rule)

    def _natively(self, new: Sequence[Tensor], cached: tuple[Tensor, Tensor], rows: int, rule: AttentionRule) -> Tensor:
        """The first `rows` tokens are those of answers."""
        if rule.reach not in self._seen:
            self._seen[rule.reach] = torch.stack([rule.reach.first_seen(self.positions).clamp(min=0), self.positions])
        seen = self._seen[rule.reach]
        if not self.prefill:
            return native.attend(new, cached, seen, rule.scale)
        of_prompts = [states[rows:] for states in new]
        for stored, states in zip(cached, of_prompts[1:], strict=True):
            stored[self.slots[rows:], :, self.positions[rows:]] = states
        bounds = torch.tensor([0, *accumulate(segment.length for segment in self.prefill.segments)])
        of_answers = native.attend([states[:rows] for states in new], cached, seen[:, :rows], rule.scale)
        return torch.cat([of_answers, native.attend_prompts(of_prompts, bounds, seen[0, rows:], rule.scale)])

    def _mask(self, span: Span, reach: Reach, dtype: torch.dtype) -> Tensor:
        """[slots, 1, 1, positions], from the first position that any of the slots sees."""
        keys = torch.arange(max(0, reach.first_seen(span.earliest)), span.width, device=self.slots.device)
        return additive(reach.sees(self.positions[span.slots, None, None, None], keys), dtype)


class ResumedAttention:
    """One pass that gives several tokens to each slot from `first` on, after the `starts` positions that they have."""

    def __init__(
        self, cache: KVCache, first: int, starts: Sequence[int], lengths: Sequence[int], device: torch.device
    ) -> None:
        self._cache = cache
        self._lengths = list(lengths)
        self._ends = {
            slot: start + length for slot, (start, length) in enumerate(zip(starts, lengths, strict=True), first)
        }
        self._slots = (first + torch.repeat_interleave(torch.tensor(lengths))).to(device)
        self.positions = torch.cat(list(map(torch.arange, starts, self._ends.values()))).to(device)
        self.wanted: Tensor | None = (torch.tensor(lengths).cumsum(0) - 1).to(device)
        self._attention = RowAttention()
        self._layer = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        keys, values = self._cache.layer(self._layer, key, value)
        self._layer += 1
        keys[self._slots, :, self.positions] = key
        values[self._slots, :, self.positions] = value
        outputs = []
        for (slot, end), own in zip(self._ends.items(), query.split(self._lengths), strict=True):
            seen = keys[slot, None, :, :end], values[slot, None, :, :end]
            outputs.append(self._attention(own.transpose(0, 1)[None], *seen, rule)[0].transpose(0, 1))
        return torch.cat(outputs)


def _one_token_each(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """[slots, heads, dim] in and out."""
    if rule.softcap or rule.sinks is not None:
        return explicit_attention(query[:, :, None], keys, values, mask, rule._replace(dropout=0.0))[:, :, 0]
    # The query heads that share a key head act as its queries, so the cache is read once and never copied.
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return scaled_dot_product_attention(grouped, keys, values, mask, scale=rule.scale).flatten(1, 2)


def _spans(widths: Sequence[int], call_cost: float) -> list[Span]:
    """A span is read up to its longest slot. It ends once its waste and the saving of the rest outweigh a call."""
    widest_after = [*accumulate(reversed(widths), max, initial=0)][-2::-1]
    spans = []
    start = width = needed = 0
    for end, (own, later) in enumerate(zip(widths, widest_after, strict=True), start=1):
        width = max(width, own)
        needed += own
        wasted = width * (end - start) - needed
        saved = (width - later) * (len(widths) - end)
        if end == len(widths) or min(wasted, saved) > call_cost:
            spans.append(Span(slice(start, end), width, min(widths[start:end]) - 1))
            start = end
            width = needed = 0
    return spans
