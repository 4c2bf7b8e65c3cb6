"""What the models that a command starts from were trained on, and the split that follows from it."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from data_utils.common.key_sets import among
from data_utils.errors import DataError
from data_utils.phases.cache import cache_folder, read_manifest
from data_utils.phases.corpus import Corpus
from data_utils.phases.phase_dataset import TRAINED_PROMPTS
from data_utils.phases.scan import Member
from data_utils.phases.selection import PhaseSelection
from data_utils.phases.splits import PIPELINE_SPLIT, Phase, SplitPlan
from data_utils.tokenization.chat_format import ChatFormat
from training.config.data import DataSettings
from training.config.files import MODEL_SETTINGS
from training.folders.saved_runs import SavedRun, saved_run
from training.models.seen_prompts import SeenPrompts
from training.trainer.data.phase_data import PhaseData, load_phase, open_corpus, phase_request
from training.trainer.data.sources import target_of

logger = logging.getLogger(__name__)

# Fewer shared prompts than this are taken for chance, such as greetings that two data sets both have.
_SHARE_OF_SAME_DATA = 0.05
# Of the pairs. The second holds where no SFT stage behind the model took a share of them.
_DEFAULT_SPLITS = {
    "reward": (PIPELINE_SPLIT, "0,6,4"),
    "dpo": ("2,8,0", "0,1,0"),
    "kto": ("2,8,0", "0,1,0"),
    "ppo": (PIPELINE_SPLIT, "0,0,1"),
}
_WITHOUT_REWARD_STAGE = "2,0,8"


class History:
    """Of some models, the first of which is the one that is trained or judged."""

    def __init__(self, models: Sequence[str], settings: DataSettings, corpus: Corpus) -> None:
        self._settings = settings
        self._corpus = corpus
        self._members: dict[Hashable, Member] = {}
        corpus.share_members(self._members)
        self._records: dict[str, SeenPrompts | None] = {}
        self.records = [self.record(name) for name in dict.fromkeys(models)]
        self.seen = SeenPrompts.merged([record for record in self.records if record])

    @property
    def answer_tokens(self) -> int:
        """The length of the longer answers that the first model was taught; 0 if that is not known."""
        return self.records[0].answer_tokens if self.records[0] else 0

    def rows_for(
        self, stage: str, phase: Phase, chat_format: ChatFormat, resumed: Mapping[str, Any]
    ) -> Callable[[int], PhaseData]:
        """Opens the stage's rows within a length limit. `resumed` is the identity of the run that goes on."""
        split = self._split_for(stage, phase)
        target = target_of(self._settings, self._corpus, phase)

        def within(limit: int) -> PhaseData:
            request = phase_request(self._settings, phase, split, limit)
            return load_phase(self._corpus, request, chat_format, self.seen.hashes, resumed, target)

        return within

    def seen_after(self, data: PhaseData) -> SeenPrompts:
        """The record of a model that is now trained on `data` too."""
        report = data.train.report
        phase = data.train.phase
        split = report.split
        if split.by_use and not report.elsewhere:
            split = replace(split, data_split=phase.sole_split)
        sources = tuple(member.fingerprint for member in self._corpus.members(phase))
        taught = 0 if phase is Phase.PPO else report.answer_tokens
        return SeenPrompts.merged([SeenPrompts(report.hashes(TRAINED_PROMPTS), sources, split, taught), self.seen])

    def _split_for(self, stage: str, phase: Phase) -> SplitPlan:
        """--data_split; else one that was given for this data before; else one that keeps no row idle."""
        if self._settings.data_split:
            return SplitPlan(self._settings.data_split)
        if phase is Phase.SFT:
            return SplitPlan(PIPELINE_SPLIT, by_use=True)
        same_data = [self.split_of(place) for place in range(len(self.records))]
        for split in same_data:
            if split and not split.by_use and split.shares[phase - 1]:
                logger.info("Following on with --data_split %s, as the same data was split before.", split.data_split)
                return SplitPlan(split.data_split)
        has_sft_share = same_data[0] is not None and 0 < same_data[0].shares[Phase.SFT - 1] < 1
        if stage == "ppo" and has_sft_share and not any(same_data[1:]):
            return SplitPlan(_WITHOUT_REWARD_STAGE, by_use=True)
        return SplitPlan(_DEFAULT_SPLITS[stage][not has_sft_share], by_use=True)

    def split_of(self, place: int) -> SplitPlan | None:
        """The split of a model's last stage, if the model has seen this data, also in a file that has changed."""
        record = self.records[place]
        if record is None:
            return None
        if self._has_the_bytes(record):
            return record.split
        prompts = self._corpus.prompts()
        return record.split if among(prompts, record.hashes).sum() > _SHARE_OF_SAME_DATA * len(prompts) else None

    def has_data_changed(self) -> bool:
        """Whether the first model was trained on another version of this data."""
        record = self.records[0]
        return record is not None and not self._has_the_bytes(record) and self.split_of(0) is not None

    def _has_the_bytes(self, record: SeenPrompts) -> bool:
        return any(member.fingerprint in record.sources for member in self._corpus.members(Phase.PPO))

    def record(self, name: str) -> SeenPrompts | None:
        """Of any model. It counts as `seen` only if it was one of those given."""
        if name not in self._records:
            self._records[name] = None  # runs may have been made from each other
            self._records[name] = SeenPrompts.of(name) or self._from_run(name)
        return self._records[name]

    def _from_run(self, name: str) -> SeenPrompts | None:
        """A model that was saved without a record gets one from its run's settings and data."""
        run = saved_run(name)
        if run is None or not run.settings.get("data_split") or not run.data().get("sources"):
            return None
        own = self._trained_in(run)
        starts = (self.record(start) for start in map(run.model, MODEL_SETTINGS) if start)
        found = [record for record in (own, *starts) if record]
        return SeenPrompts.merged(found) if found else None

    def _trained_in(self, run: SavedRun) -> SeenPrompts | None:
        """The prompts of one run's own training rows, found by splitting its data again."""
        if "train_on" in run.settings:
            phase = Phase.SFT
        else:
            phase = Phase.PPO if "actor_model_name_or_path" in run.settings else Phase.REWARD
        split = SplitPlan(run.settings["data_split"], guards_held_out=False)
        changed = None
        for corpus, is_own in self._possible_data(run):
            with suppress(DataError):  # its files are gone, or can no longer be read as they were
                sources = tuple(member.fingerprint for member in corpus.members(phase))
                if _is_unchanged(run, corpus, phase):
                    selection = PhaseSelection(corpus, split, phase, run.settings["eval_fraction"])
                    return SeenPrompts(selection.trained_prompts(), sources, split)
                if is_own and not changed:
                    changed = SeenPrompts(corpus.prompts(), sources, split)
        if changed:
            logger.warning(
                "%s has no record of its rows, and its data has changed since. So any of those rows may have been "
                "trained on, and none is held out.",
                run.folder,
            )
        return changed

    def _possible_data(self, run: SavedRun) -> Iterator[tuple[Corpus, bool]]:
        """The run's own sources, unless that needs a download; and ours, which may be the same, moved.

        Each comes with whether it has the name of the run's data.
        """
        ours = self._settings
        stored = {each.name: run.settings[each.name] for each in fields(DataSettings) if each.name in run.settings}
        theirs = DataSettings(**stored)
        theirs = replace(theirs, dataset_module=ours.dataset_module, data_output_path=ours.data_output_path)
        named = [*theirs.data_path, *(theirs.sft_only_data_path or ())]
        in_use = [*ours.data_path, *(ours.sft_only_data_path or ())]
        moved = replace(theirs, data_path=ours.data_path, sft_only_data_path=ours.sft_only_data_path, data_weights=None)
        is_namesake = [Path(name).name for name in ours.data_path] == [Path(name).name for name in theirs.data_path]
        for settings in (theirs, moved):
            if settings is moved or all(name in in_use or Path(name).exists() for name in named):
                with suppress(DataError):
                    corpus = open_corpus(settings, Phase.PPO)
                    corpus.share_members(self._members)
                    yield corpus, settings is theirs or is_namesake


def _is_unchanged(run: SavedRun, corpus: Corpus, phase: Phase) -> bool:
    """By content while the run's cache is there to say what that was, and else by the count of rows."""
    members = corpus.members(phase)
    cached = cache_folder(run.settings.get("data_output_path")) / run.fingerprints().get("--data_path", "")
    if manifest := read_manifest(cached):
        then = [fingerprint for fingerprint, _ in manifest["identity"]["sources"]]
        now: list[object] = [member.fingerprint for member in members]
    else:
        then = [source["rows_read"] for source in run.data()["sources"]]
        now = [member.scan.rows for member in members]
    return then[: len(now)] == now
