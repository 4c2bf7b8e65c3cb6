"""The decoder's keys and values: one slot per answer in progress, allocated once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from data_utils.batching import Segment
from training.models.attention import PackedAttention


class KVCache:
    def __init__(self, slots: int, capacity: int) -> None:
        self._slots, self._capacity = slots, capacity
        self._layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's [slots, heads, capacity, dim] keys and values. Their shape is learnt from the first pass."""
        if index == len(self._layers):
            # Zeros, because masking does not undo a NaN left in unwritten memory.
            keys, values = (
                states.new_zeros(self._slots, states.shape[1], self._capacity, states.shape[2])
                for states in (key, value)
            )
            self._layers.append((keys, values))
        return self._layers[index]

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self._layers:
            for states in layer:
                states[target, :, :length] = states[source, :, :length]


class CachedAttention:
    """One pass of the decoder: a new token for each of the first slots, then whole prompts for the next ones."""

    def __init__(
        self, cache: KVCache, cached_lengths: Sequence[int], prompt_lengths: Sequence[int], device: torch.device
    ) -> None:
        self._cache, self._layer = cache, 0
        self._decoding = len(cached_lengths)
        self._prefill = (
            PackedAttention([Segment(length) for length in prompt_lengths], device) if prompt_lengths else None
        )
        cached = torch.tensor(cached_lengths, dtype=torch.long)
        self.positions = torch.cat([cached, *map(torch.arange, prompt_lengths)]).to(device)
        tokens_per_slot = torch.tensor([1] * self._decoding + list(prompt_lengths))
        self._slots = torch.repeat_interleave(tokens_per_slot).to(device)
        self.last_tokens = (tokens_per_slot.cumsum(0) - 1).to(device)
        self._width = max(cached_lengths, default=0) + 1
        self._visible = (torch.arange(self._width) <= cached[:, None, None, None]).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = self._cache.layer(self._layer, key, value)
        self._layer += 1
        keys[self._slots, :, self.positions] = key
        values[self._slots, :, self.positions] = value
        rows, outputs = self._decoding, []
        if rows:
            # The query heads that share a key head act as its queries, so the cache is read once and never copied.
            grouped = query[:rows].unflatten(1, (key.shape[1], -1))
            seen = slice(rows), slice(None), slice(self._width)
            output = scaled_dot_product_attention(grouped, keys[seen], values[seen], self._visible, scale=scale)
            outputs.append(output.flatten(1, 2))
        if self._prefill:
            outputs.append(self._prefill(query[rows:], key[rows:], value[rows:], scale))
        return torch.cat(outputs)
