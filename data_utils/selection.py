"""Picks the rows of one phase, and their side, out of all the sources."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.corpus import Member, Scan, ScannedSplit
from data_utils.dialogues import Dialogues, leaders
from data_utils.duplicates import REASONS, Verdicts
from data_utils.splits import NO_KEYS, Holds, Keys, Phase, SplitPlan, hold_out, phase_share

BAD_ROW = "bad row (--skip_bad_rows)"
IN_EVAL_SPLIT = "the prompt is also in an eval split"
TRAINED_BEFORE = "it is in an eval split, but a model was trained on its prompt"
_SIDES = {1: "train", 2: "eval"}


class _Part(NamedTuple):
    """One split of one source, with rows that belong together under one key."""

    member: Member
    held_out: bool  # which of the source's splits it is
    is_eval: bool
    needs_eval: bool  # some of its rows must be held out
    scanned: ScannedSplit
    openings: Keys
    is_stock: NDArray[np.bool_]

    def having(self, keys: Keys) -> NDArray[np.bool_]:
        return np.isin(self.scanned.keys, keys) & self.scanned.readable


class PhaseSelection:
    """Works on the prompts' hashes alone."""

    def __init__(
        self,
        scans: Mapping[Member, Scan],
        split: SplitPlan,
        phase: Phase,
        eval_fraction: float,
        keeps_duplicates: bool = False,
        seen: Keys = NO_KEYS,
    ) -> None:
        """`keeps_duplicates` leaves those of the training side to a schedule. No prompt in `seen` is held out."""
        self.dropped: Counter[str] = Counter()
        self.keeps_duplicates = keeps_duplicates
        self._parts = _parts(scans, split.guards_held_out)
        self._needs = {Phase.SFT: Holds.ANSWER, Phase.REWARD: Holds.PAIR, Phase.PPO: Holds.PROMPT}[phase]
        shared = [part for part in self._parts if not part.member.sft_only]
        train, own_eval, needing_eval = _prompts(shared)
        extra_train, extra_eval, extra_needing_eval = _prompts([part for part in self._parts if part.member.sft_only])
        known = np.union1d(train, own_eval)
        # SFT-only sources must not move any other prompt: stages 2 and 3 split without knowing of them.
        extra_eval = np.setdiff1d(extra_eval, known)
        extra_train = np.setdiff1d(extra_train, np.union1d(known, extra_eval))
        train = np.setdiff1d(train, own_eval)
        pools = _pools(train, shared, split, phase)

        self._own_eval = _union([*_pools(own_eval, shared, split, phase), extra_eval])
        planned = _union(
            [hold_out(np.intersect1d(pool, needing_eval), eval_fraction) for pool in pools]
            + [hold_out(np.intersect1d(extra_train, extra_needing_eval), eval_fraction)]
        )
        own = _union([*pools, extra_train])
        self._trained_before = _union(
            [part.scanned.keys[np.isin(part.openings, seen) | part.is_stock] for part in self._parts]
        )
        spare = np.setdiff1d(np.union1d(needing_eval, extra_needing_eval), np.union1d(own_eval, self._trained_before))
        held_out = _replaced(planned, self._trained_before, np.intersect1d(spare, own), np.intersect1d(spare, train))
        self._eval = np.union1d(self._own_eval, held_out)
        self._train = np.setdiff1d(own, held_out)
        self.rows = self._count(np.union1d(self._train, self._eval))
        self.passed_over = self._count(np.setdiff1d(planned, held_out))
        self.elsewhere = self._count(np.setdiff1d(known, np.union1d(self._train, self._eval)), shared)

    def samples(self, member: Member) -> Iterator[tuple[str, Any, Verdicts | None, int]]:
        """The phase's samples of one source, in its order: "train" or "eval", the sample, and where its verdict is."""
        for part in self._parts:
            if part.member is member and any(sides := self._sides(part)):
                # Not strict: a source that has changed since its scan is caught by its fingerprint.
                numbers = (number for number, code in enumerate(sides) if code)
                for number, sample in zip(numbers, member.source.select(part.held_out, iter(sides)), strict=False):
                    yield _SIDES[sides[number]], sample, part.scanned.verdicts, number

    def trained_prompts(self) -> Keys:
        """The hashes of the training rows' prompts, and of their earlier turns."""
        trained = (part.having(self._train) & (part.scanned.holds >= self._needs) for part in self._parts)
        return _union([part.scanned.dialogues.hashes_of(rows) for part, rows in zip(self._parts, trained, strict=True)])

    def held_out_openings(self) -> Keys:
        """A held-out row is new to a model that has no such hash among its `trained_prompts`."""
        return _union([part.openings[part.having(self._eval)] for part in self._parts])

    def _count(self, keys: Keys, parts: Sequence[_Part] | None = None) -> int:
        return sum(int(part.having(keys).sum()) for part in parts or self._parts)

    def _sides(self, part: _Part) -> bytes:
        scanned = part.scanned
        in_train, in_eval, in_own_eval = map(part.having, (self._train, self._eval, self._own_eval))
        leaked = in_own_eval & (not part.is_eval)
        not_new = in_own_eval & part.is_eval & part.having(self._trained_before)
        self.dropped += Counter({IN_EVAL_SPLIT: int(leaked.sum()), TRAINED_BEFORE: int(not_new.sum())})
        if part.member.sft_only:
            elsewhere = scanned.readable & ~in_train & ~in_eval
            self.dropped += Counter({"the prompt belongs to another phase": int(elsewhere.sum())})
        sides = (in_train + 2 * (in_eval & ~leaked & ~not_new)).astype(np.uint8)
        if scanned.verdicts is not None:
            goes = (scanned.verdicts.layers > 0) & (sides > self.keeps_duplicates)
            counts = np.bincount(scanned.verdicts.layers[goes]).tolist()
            self.dropped += Counter({f"duplicate ({REASONS[code]} layer)": count for code, count in enumerate(counts)})
            sides[goes] = 0
        return sides.tobytes()


def _parts(scans: Mapping[Member, Scan], guards_held_out: bool) -> list[_Part]:
    parts = []
    for member, scan in scans.items():
        named = member.named_split if guards_held_out else None
        for held_out in (False, True):
            scanned = scan.split(held_out)
            is_eval = held_out or named == "eval"
            needs_eval = not (is_eval or named or scan.held_out.readable.any())
            is_stock = np.zeros(len(scanned.keys), np.bool_)
            parts.append(_Part(member, held_out, is_eval, needs_eval, scanned, scanned.dialogues.prompts, is_stock))
    if not guards_held_out or all(part.scanned.dialogues.counts.max(initial=1) == 1 for part in parts):
        return parts
    shared = [part for part in parts if not part.member.sft_only]
    extra = [part for part in parts if part.member.sft_only]
    tied = _tied(shared, shared)
    # The shared sources are tied first and alone, since the later stages do not read the others.
    return tied + _tied(shared + extra, tied + extra)[len(tied) :] if extra else tied


def _tied(parts: Sequence[_Part], placed: Sequence[_Part]) -> list[_Part]:
    """Rows of one dialogue take their leader's key, as `placed` has it."""
    if not parts:
        return []
    openings, is_stock = Dialogues.joined([part.scanned.dialogues for part in parts]).openings()
    sizes = [len(part.scanned.keys) for part in parts]
    sft_only = np.repeat([part.member.sft_only for part in parts], sizes)
    leading = leaders(np.concatenate([part.scanned.keys for part in parts]), openings, sft_only)
    keys = np.concatenate([part.scanned.keys for part in placed])[leading]
    columns = (np.split(column, np.cumsum(sizes)[:-1]) for column in (keys, openings, is_stock))
    return [
        part._replace(scanned=part.scanned._replace(keys=own_keys), openings=own_openings, is_stock=own_stock)
        for part, own_keys, own_openings, own_stock in zip(parts, *columns, strict=True)
    ]


def _pools(keys: Keys, parts: Sequence[_Part], split: SplitPlan, phase: Phase) -> list[Keys]:
    """The phase's part of `keys`, in pools that each give their own fraction to be held out."""
    if not split.by_use:
        return [phase_share(keys, split.shares, phase)]

    def holding(least: Holds) -> Keys:
        return _union([part.scanned.keys[part.scanned.holds >= least] for part in parts])

    with_pair, with_answer = holding(Holds.PAIR), holding(Holds.ANSWER)
    pairs = np.intersect1d(keys, with_pair)
    answers = np.setdiff1d(np.intersect1d(keys, with_answer), pairs)
    prompts = np.setdiff1d(keys, with_answer)
    # Only a whole pipeline keeps rows for another phase. What a phase takes and cannot use is counted as dropped.
    if not (len(with_pair) and all(split.shares)):
        return [phase_share(pairs, split.shares, phase), answers, prompts]
    return [phase_share(pairs, split.shares, phase), {Phase.SFT: answers, Phase.PPO: prompts}.get(phase, NO_KEYS)]


def _replaced(planned: Keys, trained_before: Keys, own: Keys, others: Keys) -> Keys:
    """If under half of `planned` are new, more are held out: the phase's `own` if it has any, else `others`."""
    kept = np.setdiff1d(planned, trained_before)
    # Half at most, so that a few new rows among old ones are not all kept from training.
    spare = np.setdiff1d(own, kept)
    spare = np.concatenate([spare[: len(spare) // 2], np.setdiff1d(others, own)])
    return np.union1d(kept, spare[: max(0, (len(planned) + 1) // 2 - len(kept))])


def _prompts(parts: Sequence[_Part]) -> tuple[Keys, Keys, Keys]:
    """The prompts of the train splits, of the eval splits, and of the sources that have no eval split."""
    return (
        _union([part.scanned.distinct for part in parts if not part.is_eval]),
        _union([part.scanned.distinct for part in parts if part.is_eval]),
        _union([part.scanned.distinct for part in parts if part.needs_eval]),
    )


def _union(arrays: Sequence[Keys]) -> Keys:
    return np.unique(np.concatenate([NO_KEYS, *arrays]))
