"""Picks the rows of one phase, and their side, out of all the sources."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_utils.corpus import Member, Scan, ScannedSplit
from data_utils.duplicates import REASONS, Verdicts
from data_utils.splits import Keys, Phase, hold_out, phase_share

BAD_ROW = "bad row (--skip_bad_rows)"
IN_EVAL_SPLIT = "the prompt is also in an eval split"
_SIDES = {1: "train", 2: "eval"}


class PhaseSelection:
    """Works on the prompts' hashes alone."""

    def __init__(
        self,
        scans: Mapping[Member, Scan],
        shares: Sequence[float],
        phase: Phase,
        eval_fraction: float,
        keeps_duplicates: bool = False,
    ) -> None:
        """`keeps_duplicates` leaves those of the training side to a schedule."""
        self.dropped: Counter[str] = Counter()
        self._scans, self.keeps_duplicates = scans, keeps_duplicates
        train, own_eval, needing_eval = _prompts([scan for member, scan in scans.items() if not member.sft_only])
        extra_train, extra_eval, extra_needing_eval = _prompts(
            [scan for member, scan in scans.items() if member.sft_only]
        )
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

    def samples(self, member: Member) -> Iterator[tuple[str, Any, Verdicts | None, int]]:
        """The phase's samples of one source, in its order: "train" or "eval", the sample, and where its verdict is."""
        for held_out in (False, True):
            scanned = self._scans[member].split(held_out)
            sides = self._sides(scanned, held_out, member.sft_only)
            if any(sides):
                # Not strict: a source that has changed since its scan is caught by its fingerprint.
                numbers = (number for number, code in enumerate(sides) if code)
                for number, sample in zip(numbers, member.source.select(held_out, iter(sides)), strict=False):
                    yield _SIDES[sides[number]], sample, scanned.verdicts, number

    def _sides(self, scanned: ScannedSplit, held_out: bool, sft_only: bool) -> bytes:
        in_train, in_eval, in_own_eval = (
            np.isin(scanned.keys, keys) & scanned.readable for keys in (self._train, self._eval, self._own_eval)
        )
        leaked = in_own_eval & (not held_out)
        self.dropped += Counter({IN_EVAL_SPLIT: int(leaked.sum())})
        if sft_only:
            elsewhere = scanned.readable & ~in_train & ~in_eval
            self.dropped += Counter({"the prompt belongs to another phase": int(elsewhere.sum())})
        sides = (in_train + 2 * (in_eval & ~leaked)).astype(np.uint8)
        if scanned.verdicts is not None:
            goes = (scanned.verdicts.layers > 0) & (sides > self.keeps_duplicates)
            counts = np.bincount(scanned.verdicts.layers[goes]).tolist()
            self.dropped += Counter({f"duplicate ({REASONS[code]} layer)": count for code, count in enumerate(counts)})
            sides[goes] = 0
        return sides.tobytes()


def _prompts(scans: Sequence[Scan]) -> tuple[Keys, Keys, Keys]:
    """The prompts of the train splits, of the eval splits, and of the sources that have no eval split."""
    train = own_eval = needing_eval = np.empty(0, np.uint64)
    for scan in scans:
        source_train, source_eval = scan.train.distinct, scan.held_out.distinct
        train, own_eval = np.union1d(train, source_train), np.union1d(own_eval, source_eval)
        if not len(source_eval):
            needing_eval = np.union1d(needing_eval, source_train)
    return train, own_eval, needing_eval
