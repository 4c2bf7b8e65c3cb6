"""The split: gives every distinct prompt one phase, and one side of train and eval. It works on hashes alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.common.key_sets import NO_KEYS, Keys, among, outside, union, within
from data_utils.dedup.config import REASONS
from data_utils.phases.corpus import Corpus
from data_utils.phases.duplicates import Split, Verdicts
from data_utils.phases.scan import Holds, Member, ScannedSplit
from data_utils.phases.splits import PIPELINE_SPLIT, Phase, SplitPlan, parse_split
from data_utils.phases.tasks import most_to_share

BAD_ROW = "bad row (--skip_bad_rows)"
IN_EVAL_SPLIT = "the prompt is also in an eval split"
TRAINED_BEFORE = "it is in an eval split, but a model was trained on its prompt"
_SIDES = {1: "train", 2: "eval"}
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Selected(NamedTuple):
    side: str  # "train" or "eval"
    sample: Any  # as its source gives it
    verdicts: Verdicts | None  # on all the rows of its split
    number: int  # its place among those
    held_out: bool  # which of the source's splits that is


class _Part(NamedTuple):
    """One split of one source."""

    member: Member
    held_out: bool  # which of the source's splits it is
    is_eval: bool
    needs_eval: bool  # some of its rows must be held out
    scanned: ScannedSplit
    verdicts: Verdicts | None
    keys: Keys  # [rows]; those that belong together have the same
    openings: Keys  # [rows]
    is_stock: NDArray[np.bool_]  # [rows]

    def having(self, keys: Keys) -> NDArray[np.bool_]:
        return among(self.keys, keys) & self.scanned.readable


class PhaseSelection:
    """The rows of one phase, out of all the sources.

    `keeps_duplicates` leaves those of the training side to a schedule. No prompt in `seen` is held out.
    """

    def __init__(
        self,
        corpus: Corpus,
        split: SplitPlan,
        phase: Phase,
        eval_fraction: float,
        keeps_duplicates: bool = False,
        seen: Keys = NO_KEYS,
    ) -> None:
        self.dropped: Counter[str] = Counter()  # by reason, once `samples` has been through
        self._phase = phase
        self._unpaired = corpus.unpaired
        self._keeps_duplicates = keeps_duplicates
        self._parts = _parts(corpus, phase, split.guards_held_out)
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
            *(_hold_out(within(pool, needing_eval), eval_fraction) for pool in pools),
            _hold_out(within(extra_train, extra_needing_eval), eval_fraction),
        )
        own = union(*pools, extra_train)
        self._trained_before = union(*(part.keys[among(part.openings, seen) | part.is_stock] for part in self._parts))
        spare = outside(union(needing_eval, extra_needing_eval), union(own_eval, self._trained_before))
        held_out = _replaced(planned, self._trained_before, within(spare, own), within(spare, train))
        self._eval = union(self._own_eval, held_out)
        self._train = outside(own, held_out)
        taken = union(self._train, self._eval)
        self.rows = _count(taken, self._parts)
        # The rows that would have been held out, had no model seen them.
        self.passed_over = _count(outside(planned, held_out), self._parts)
        self.elsewhere = _count(outside(known, taken), shared)  # the rows that are left to other phases

    def samples(self, member: Member) -> Iterator[Selected]:
        """The phase's rows of one source, in its order. This is the second pass over the source."""
        for part in self._parts:
            if part.member is member and any(sides := self._sides(part)):
                # Not strict: a source that has changed since its scan is caught by its fingerprint.
                numbers = (number for number, code in enumerate(sides) if code)
                for number, sample in zip(numbers, member.source.select(part.held_out, iter(sides)), strict=False):
                    yield Selected(_SIDES[sides[number]], sample, part.verdicts, number, part.held_out)

    def trained_prompts(self) -> Keys:
        """The hashes of the training rows' prompts, and of their earlier turns."""
        hashes = []
        for part in self._parts:
            is_trained = part.having(self._train) & part.scanned.serves(self._phase, self._unpaired)
            hashes.append(part.scanned.hashes[np.repeat(is_trained, part.scanned.counts)])
        return union(*hashes)

    def held_out_openings(self) -> Keys:
        """A held-out row is new to a model that has no such hash among its `trained_prompts`."""
        return union(*(part.openings[part.having(self._eval)] for part in self._parts))

    def _sides(self, part: _Part) -> bytes:
        """A byte for each row: 0 if the phase does not take it, else the code of its side."""
        in_train, in_eval, in_own_eval = map(part.having, (self._train, self._eval, self._own_eval))
        leaked = in_own_eval & (not part.is_eval)
        not_new = in_own_eval & part.is_eval & part.having(self._trained_before)
        self.dropped += Counter({IN_EVAL_SPLIT: int(leaked.sum()), TRAINED_BEFORE: int(not_new.sum())})
        if part.member.sft_only:
            elsewhere = part.scanned.readable & ~in_train & ~in_eval
            self.dropped += Counter({"the prompt belongs to another phase": int(elsewhere.sum())})
        sides = (in_train + 2 * (in_eval & ~leaked & ~not_new)).astype(np.uint8)
        if part.verdicts is not None:
            goes = (part.verdicts.layers > 0) & (sides > self._keeps_duplicates)
            counts = np.bincount(part.verdicts.layers[goes]).tolist()
            self.dropped += Counter({f"duplicate ({REASONS[code]} layer)": count for code, count in enumerate(counts)})
            sides[goes] = 0
        return sides.tobytes()


def _parts(corpus: Corpus, phase: Phase, guards_held_out: bool) -> list[_Part]:
    parts = []
    for member in corpus.members(phase):
        named = member.named_split if guards_held_out else None
        for held_out in (False, True):
            scanned = corpus.scanned(Split(member, held_out), phase)
            verdicts = corpus.verdicts(phase).get(Split(member, held_out))
            keys = scanned.keys
            if verdicts:
                is_task = keys != member.scan.split(held_out).keys  # which is no copy of the others with its prompt
                keys = np.where(is_task, keys, verdicts.keys)
                verdicts = verdicts._replace(layers=np.where(is_task, 0, verdicts.layers))
            is_eval = held_out or named == "eval"
            needs_eval = not (is_eval or named or member.scan.held_out.readable.any())
            no_stock = np.zeros(len(keys), np.bool_)
            parts.append(
                _Part(member, held_out, is_eval, needs_eval, scanned, verdicts, keys, scanned.prompts, no_stock)
            )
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
    openings, is_stock = _openings([part.scanned for part in parts])
    sizes = [len(part.keys) for part in parts]
    sft_only = np.repeat([part.member.sft_only for part in parts], sizes)
    leading = _leaders(np.concatenate([part.keys for part in parts]), openings, sft_only)
    keys = np.concatenate([part.keys for part in placed])[leading]
    columns = (np.split(column, np.cumsum(sizes)[:-1]) for column in (keys, openings, is_stock))
    return [
        part._replace(keys=own_keys, openings=own_openings, is_stock=own_stock)
        for part, own_keys, own_openings, own_stock in zip(parts, *columns, strict=True)
    ]


def _openings(scans: Sequence[ScannedSplit]) -> tuple[Keys, NDArray[np.bool_]]:
    """Each row's first prompt after any stock opening, and whether the row is itself part of a stock opening.

    A stock opening, such as a greeting or few-shot examples, is one that many different dialogues have.
    Tying those rows together would leave nothing to split.
    """
    hashes = np.concatenate([scan.hashes for scan in scans])
    counts = np.concatenate([scan.counts for scan in scans])
    if len(hashes) == len(counts):
        return hashes, np.zeros(len(counts), np.bool_)
    ends = np.cumsum(counts)
    starts = ends - counts
    prompts = hashes[ends - 1]
    _, distinct = np.unique(prompts, return_index=True)
    # A dialogue that is there at several lengths counts once, by the row that no other continues.
    is_longest = np.zeros(len(prompts), np.bool_)
    is_longest[distinct] = ~among(prompts[distinct], union(np.delete(hashes, ends - 1)))
    openings, dialogues = np.unique(hashes[np.repeat(is_longest, counts)], return_counts=True)
    is_stock = among(hashes, openings[dialogues > most_to_share(len(distinct))])
    own_start = starts + np.add.reduceat(is_stock, starts, dtype=np.int64)
    return hashes[np.minimum(own_start, ends - 1)], is_stock[ends - 1]


def _leaders(keys: Keys, openings: Keys, yields: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each row, the one that stands for all that are linked to it by equal keys or equal openings.

    A row that `yields` leads only where all do. Taking the least key would move large groups to the split's start.
    """
    order = np.lexsort((keys * _SCRAMBLE, yields))
    ranks = np.argsort(order)
    links = [np.unique(column, return_inverse=True)[1] for column in (keys, openings)]
    while True:
        before = ranks
        for groups in links:
            least = np.full(len(ranks), len(ranks))
            np.minimum.at(least, groups, ranks)
            ranks = least[groups]
        if np.array_equal(ranks, before):
            return order[ranks]


def _pools(keys: Keys, parts: Sequence[_Part], split: SplitPlan, phase: Phase, is_eval: bool = False) -> list[Keys]:
    """The phase's part of `keys`, in pools that each give their first keys to be held out."""
    if not split.by_use:
        return [_phase_share(keys, split.shares, phase)]

    def holding(least: Holds) -> Keys:
        return union(*(part.keys[part.scanned.holds >= least] for part in parts))

    with_pair = holding(Holds.PAIR)
    with_answer = holding(Holds.ANSWER)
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
    shares = [_phase_share(keys, parse_split(PIPELINE_SPLIT), phase) for phase in phases]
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
        union(*(part.keys[part.scanned.readable] for part in parts if not part.is_eval)),
        union(*(part.keys[part.scanned.readable] for part in parts if part.is_eval)),
        union(*(part.keys[part.scanned.readable] for part in parts if part.needs_eval)),
    )


def _count(keys: Keys, parts: Sequence[_Part]) -> int:
    return sum(int(part.having(keys).sum()) for part in parts)


def _phase_share(sorted_keys: Keys, shares: Sequence[float], phase: Phase) -> Keys:
    """The phases take the keys in their order, which is a seeded shuffle."""
    counts = _apportion(len(sorted_keys), shares)
    start = sum(counts[: phase - 1])
    return sorted_keys[start : start + counts[phase - 1]]


def _hold_out(keys: Keys, eval_fraction: float) -> Keys:
    """The first prompts, for evaluation: at least one if any are asked for, and never all."""
    if eval_fraction == 0 or len(keys) < 2:
        return keys[:0]
    return keys[: _apportion(len(keys), (eval_fraction, 1 - eval_fraction))[0]]


def _apportion(total: int, shares: Sequence[float]) -> list[int]:
    """Whole counts by largest remainder. No share above zero goes empty while another has one to spare."""
    counts = [int(total * share) for share in shares]
    wanted = [index for index, share in enumerate(shares) if share > 0]
    for index in sorted(wanted, key=lambda index: counts[index] - total * shares[index])[: total - sum(counts)]:
        counts[index] += 1
    for index in wanted:
        if counts[index] == 0 and max(counts) > 1:
            counts[counts.index(max(counts))] -= 1
            counts[index] = 1
    return counts
