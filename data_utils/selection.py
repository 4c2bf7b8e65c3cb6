"""Picks the rows of one phase, and their side, out of all the sources."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from data_utils.conversation import Example
from data_utils.raw_datasets import PromptRawDataset
from data_utils.splits import Keys, Phase, contains, distinct_keys, hold_out, phase_share, prompt_key


class PhaseSelection:
    """Reads every source once for its prompts, and keeps only their hashes."""

    def __init__(
        self,
        sources: Sequence[PromptRawDataset],
        sft_only_sources: Sequence[PromptRawDataset],
        shares: Sequence[float],
        phase: Phase,
        eval_fraction: float,
        seed: int,
    ) -> None:
        self._sources, self._sft_only_sources, self._seed = sources, sft_only_sources, seed
        self.rows_read = 0
        self.dropped: Counter[str] = Counter()

        train, own_eval, needing_eval = self._prompts(sources)
        extra_train, extra_eval, extra_needing_eval = self._prompts(sft_only_sources)
        known = np.union1d(train, own_eval)
        # SFT-only sources must not move any other prompt: stages 2 and 3 split without knowing of them.
        extra_eval = np.setdiff1d(extra_eval, known)
        extra_train = np.setdiff1d(extra_train, np.union1d(known, extra_eval))
        train = phase_share(np.setdiff1d(train, own_eval), shares, phase)

        self._own_eval = np.union1d(phase_share(own_eval, shares, phase), extra_eval)
        held_out = np.union1d(
            hold_out(np.intersect1d(train, needing_eval), eval_fraction),
            hold_out(np.intersect1d(extra_train, extra_needing_eval), eval_fraction),
        )
        self._eval = np.union1d(self._own_eval, held_out)
        self._train = np.setdiff1d(np.union1d(train, extra_train), held_out)

    def _prompts(self, sources: Sequence[PromptRawDataset]) -> tuple[Keys, Keys, Keys]:
        """The prompts of the train splits, of the eval splits, and of the sources that have no eval split."""
        train = own_eval = needing_eval = np.empty(0, np.uint64)
        for source in sources:
            source_train, source_eval = (
                distinct_keys((example.prompt for example in self._counted(source._examples(held_out))), self._seed)
                for held_out in (False, True)
            )
            train, own_eval = np.union1d(train, source_train), np.union1d(own_eval, source_eval)
            if not len(source_eval):
                needing_eval = np.union1d(needing_eval, source_train)
        return train, own_eval, needing_eval

    def _counted(self, examples: Iterator[Example]) -> Iterator[Example]:
        for example in examples:
            self.rows_read += 1
            yield example

    def examples(self, side: str) -> Iterator[Example]:
        """The rows of "train" or "eval", in the sources' order."""
        for source in (*self._sources, *self._sft_only_sources):
            for held_out in (False, True):
                for example in source._examples(held_out):
                    key = prompt_key(example.prompt, self._seed)
                    if contains(self._eval, key):
                        if side == "eval" and (held_out or not contains(self._own_eval, key)):
                            yield example
                        elif side == "eval":
                            self.dropped["the prompt is also in an eval split"] += 1
                    elif side == "train" and contains(self._train, key):
                        yield example
                    elif side == "train" and source in self._sft_only_sources:
                        self.dropped["the prompt belongs to another phase"] += 1
