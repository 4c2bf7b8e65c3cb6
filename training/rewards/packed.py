"""One of our reward models on the packed path, where the answers to a prompt share its tokens and nothing is padded."""

from collections.abc import Sequence

import torch

from data_utils.batching import last_token, pack
from training.models.passes import passes_alone, tokens_per_pass
from training.models.self_check import choose_path
from training.models.stored_weights import forget_stored_weights
from training.rewards.classifier import TextRewardModel
from training.rewards.sample import Sample


class PackedRewardModel(TextRewardModel):
    """It reads the same ids as its parent, and gives the same scores."""

    def load(self, dtype: torch.dtype, device: torch.device, batch_size: int, offload: bool = False) -> None:
        """It stays on the device."""
        self._model = self.source.load_scalar_model(dtype, trained=True).to(device)
        forget_stored_weights(self._model.transformer)
        choose_path(self._model, self._limit, self.source.name, quiet=True)
        self._model.tokens_per_pass = tokens_per_pass(self.source.config, device, dtype)
        self._batch_size = batch_size

    def _scores(self, samples: Sequence[Sample]) -> torch.Tensor:
        rows = [last_token(torch.tensor(self._encode(sample)["input_ids"])) for sample in samples]
        by_prompt: dict[object, list[int]] = {}
        for place, sample in enumerate(samples):
            by_prompt.setdefault(sample.turns, []).append(place)
        size = self._batch_size
        groups = [same[start : start + size] for same in by_prompt.values() for start in range(0, len(same), size)]

        def tokens(group: list[int]) -> int:
            return len(pack([[rows[place] for place in group]]).input_ids)

        scores = torch.empty(len(samples))
        for taken in passes_alone(groups, tokens, size // max(map(len, groups)), self._model):
            batch = pack([[rows[place] for place in group] for group in taken])
            scores[[place for group in taken for place in group]] = self._model(batch).cpu()
        return scores
