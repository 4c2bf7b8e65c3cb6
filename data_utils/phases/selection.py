"""Picks the rows of one phase, and their side, out of all the sources."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.common.key_sets import NO_KEYS, Keys, among, outside, union, within
from data_utils.dedup.config import REASONS
from data_utils.phases.corpus import Member, Scan, ScannedSplit
from data_utils.phases.dialogues import Dialogues, leaders
from data_utils.phases.duplicates import Verdicts
from data_utils.phases.splits import PIPELINE_SPLIT, Holds, Phase, SplitPlan, hold_out, parse_split, phase_share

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

    @property
    def readable_keys(self) -> Keys:
        return self.scanned.keys[self.scanned.readable]

    def having(self, keys: Keys) -> NDArray[np.bool_]:
        return among(self.scanned.keys, keys) & self.scanned.readable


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
        known = union(train, own_eval)
        # SFT-only sources must not move any other prompt: stages 2 and 3 split without knowing of them.
        extra_eval = outside(extra_eval, known)
        extra_train = outside(extra_train, union(known, extra_eval))
        train = outside(train, own_eval)
        pools = _pools(train, shared, split, phase)

        self._own_eval = union(*_pools(own_eval, shared, split, phase, is_eval=True), extra_eval)
        planned = union(
            *(hold_out(within(pool, needing_eval), eval_fraction) for pool in pools),
            hold_out(within(extra_train, extra_needing_eval), eval_fraction),
        )
        own = union(*pools, extra_train)
        self._trained_before = union(
            *(part.scanned.keys[among(part.openings, seen) | part.is_stock] for part in self._parts)
        )
        spare = outside(union(needing_eval, extra_needing_eval), union(own_eval, self._trained_before))
        held_out = _replaced(planned, self._trained_before, within(spare, own), within(spare, train))
        self._eval = union(self._own_eval, held_out)
        self._train = outside(own, held_out)
        taken = union(self._train, self._eval)
        self.rows = _count(taken, self._parts)
        self.passed_over = _count(outside(planned, held_out), self._parts)
        self.elsewhere = _count(outside(known, taken), shared)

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
        return union(*(part.scanned.dialogues.hashes_of(rows) for part, rows in zip(self._parts, trained, strict=True)))

    def held_out_openings(self) -> Keys:
        """A held-out row is new to a model that has no such hash among its `trained_prompts`."""
        return union(*(part.openings[part.having(self._eval)] for part in self._parts))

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
    if not guards_held_out:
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


def _pools(keys: Keys, parts: Sequence[_Part], split: SplitPlan, phase: Phase, is_eval: bool = False) -> list[Keys]:
    """The phase's part of `keys`, in pools that each give their first keys to be held out."""
    if not split.by_use:
        return [phase_share(keys, split.shares, phase)]

    def holding(least: Holds) -> Keys:
        return union(*(part.scanned.keys[part.scanned.holds >= least] for part in parts))

    with_pair, with_answer = holding(Holds.PAIR), holding(Holds.ANSWER)
    own_shares = [each for each in Phase if each is phase or not split.shares[each - 1]]
    pairs = _in_turn(within(keys, with_pair), own_shares)
    answers = _in_turn(outside(within(keys, with_answer), with_pair), list(Phase))
    prompts = _in_turn(outside(keys, with_answer), list(Phase))
    # Only a whole pipeline keeps rows for another phase. What a phase takes and cannot use is counted as dropped.
    if not (len(with_pair) and all(split.shares)) or (is_eval and phase is Phase.PPO):
        return [pairs, answers, prompts]
    return [pairs, {Phase.SFT: answers, Phase.PPO: prompts}.get(phase, NO_KEYS)]


def _in_turn(keys: Keys, phases: Sequence[Phase]) -> Keys:
    """The pipeline's shares for these phases, interleaved.

    The first keys are then those that the pipeline holds out, and so are new even to a model of it that has no record.
    """
    shares = [phase_share(keys, parse_split(PIPELINE_SPLIT), phase) for phase in phases]
    places = np.concatenate([(np.arange(len(share)) + 0.5) / len(share) for share in shares])
    return np.concatenate(shares)[np.argsort(places, kind="stable")]


def _replaced(planned: Keys, trained_before: Keys, own: Keys, others: Keys) -> Keys:
    """If under half of `planned` are new, more are held out: the phase's `own` if it has any, else `others`."""
    kept = outside(planned, trained_before)
    # Half at most, so that a few new rows among old ones are not all kept from training.
    spare = outside(own, kept)
    spare = np.concatenate([spare[: len(spare) // 2], outside(others, own)])
    return union(kept, spare[: max(0, (len(planned) + 1) // 2 - len(kept))])


def _prompts(parts: Sequence[_Part]) -> tuple[Keys, Keys, Keys]:
    """The prompts of the train splits, of the eval splits, and of the sources that have no eval split."""
    return (
        union(*(part.readable_keys for part in parts if not part.is_eval)),
        union(*(part.readable_keys for part in parts if part.is_eval)),
        union(*(part.readable_keys for part in parts if part.needs_eval)),
    )


def _count(keys: Keys, parts: Sequence[_Part]) -> int:
    return sum(int(part.having(keys).sum()) for part in parts)
