"""What the records say of how far a judge is from the run whose model it judges."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_utils.common.key_sets import NO_KEYS, Keys, outside, union, within
from training.config.files import MODEL_SETTINGS, full_path
from training.errors import UserError
from training.folders.adapters import holds_model
from training.folders.files import json_object
from training.folders.fingerprints import weights_fingerprint
from training.folders.layout import ADAPTER, SUMMARY
from training.folders.saved_runs import SavedRun, saved_run, with_bases
from training.models.loading import ModelSource
from training.models.model_files import ModelFiles
from training.trainer.data.history import History

_SHARE_BY_CHANCE = 0.05  # such as greetings that two data sets both have
_LEARN_FROM_PREFERENCES = ("reward", "dpo", "kto")
_REWARD = "reward_model_name_or_path"


class Independence(NamedTuple):
    trained_on: bool  # the judge is a reward model that the answers were optimised for, or was made from one
    independent: bool
    shared_prompts: float | None  # of the judge's, those that the run's preferences also had; None if unknown
    notes: list[str]


class _Ancestor(NamedTuple):
    name: str
    marks: set[str]  # fingerprints, any of which tells it
    is_reward: bool  # or a critic
    run: SavedRun | None
    is_there: bool  # and has not been replaced


def independence(judge: ModelSource, model: ModelSource, picker: ModelSource | None, history: History) -> Independence:
    """`picker` is the reward model of --best_of."""
    ours = _lineage(model) + (_lineage(picker) if picker else [])
    theirs = _lineage(judge)
    rewards = [each for each in ours if each.is_reward]
    is_in_the_run = bool(theirs[0].marks & _marks(ours))
    trained_on = bool(judge.score_count and (is_in_the_run or _marks(rewards) & _marks(theirs)))
    is_itself = not judge.score_count and bool(is_in_the_run or ours[0].marks & _marks(theirs))
    is_related = trained_on or is_itself
    notes = []
    if trained_on:
        notes.append(
            "The judge is not independent: it is the run's own reward model or critic, a copy, or was made from one."
        )
    elif is_itself:
        notes.append("The judge is not independent: it is this model or of its line, and may favour its own words.")
    known = _preferences(theirs, history) if judge.score_count else NO_KEYS
    preferences = _preferences(ours, history)
    if not len(preferences) and (rewards or not ours[0].run) and (record := history.record(model.name)):
        preferences = record.hashes  # it has the reward model's too, which is all that is left of that
    if not (len(known) and len(preferences)):
        if judge.score_count and not trained_on and not len(known):
            notes.append(f"Nothing says what {judge.name} was trained on, so it may know the run's pairs.")
        return Independence(trained_on, not is_related, None, notes)
    shared = len(within(known, preferences))
    is_same_data = shared > _SHARE_BY_CHANCE * min(len(known), len(preferences))
    if shared and not trained_on:
        notes.append(
            f"The judge {'is not independent: it ' * is_same_data}was trained on {shared / len(preferences):.1%} of "
            f"the prompts that the run's preferences came from, which are {shared / len(known):.1%} of its own."
        )
    return Independence(trained_on, not (is_related or is_same_data), shared / len(known), notes)


def _marks(ancestors: list[_Ancestor]) -> set[str]:
    return {mark for each in ancestors for mark in each.marks}


def _lineage(source: ModelSource) -> list[_Ancestor]:
    """The model first, and then all that went into it."""
    return list(_ancestors(source.name, source.fingerprint(), bool(source.score_count), set()))


def _ancestors(name: str, stored: str | None, is_reward: bool, met: set[object]) -> Iterator[_Ancestor]:
    if (key := (full_path(name), stored, is_reward)) in met:  # runs may have been made from each other
        return
    met.add(key)
    folder = Path(os.path.expanduser(name))
    is_there = holds_model(folder) and _is_unchanged(name, stored)
    run = saved_run(name) if is_there else None
    weights = [weights_fingerprint(each) for each in (folder, folder / ADAPTER) if is_there]
    yield _Ancestor(name, set(filter(None, [stored, *weights])), is_reward, run, is_there or not folder.exists())
    if not run:
        return
    if holds_model(critic := run.folder / "critic"):
        yield _Ancestor(str(critic), set(filter(None, [weights_fingerprint(critic)])), True, None, False)
    is_by_critic = not run.settings.get(_REWARD) and run.settings.get("reward_model_weight") != 0
    rewarding = "critic_model_name_or_path" if is_by_critic else _REWARD
    for setting in MODEL_SETTINGS:
        if start := run.model(setting):
            is_scalar = setting == rewarding or _stage(saved_run(start)) == "reward"
            yield from _ancestors(start, run.fingerprints().get(f"--{setting}"), is_scalar, met)


def _is_unchanged(name: str, stored: str | None) -> bool:
    """An adapter whose base is not on this disk passes, as nothing is fetched for a look at the records."""
    if stored is None or not all(holds_model(Path(os.path.expanduser(each))) for each in with_bases(name)):
        return True
    try:
        return stored == ModelFiles(name, "--judge", allow_pickle=False).fingerprint()
    except UserError:
        return False


def _stage(run: SavedRun | None) -> object:
    return run and json_object(run.folder / SUMMARY).get("stage")


def _preferences(lineage: list[_Ancestor], history: History) -> Keys:
    """The prompts of their pairs. A model's record also has those of its SFT stage, which two may well share."""
    found = []
    for each in lineage:
        has_preferences = _stage(each.run) in _LEARN_FROM_PREFERENCES if each.run else each.is_reward
        if each.is_there and has_preferences and (record := history.record(each.name)):
            start = each.run and each.run.model("model_name_or_path")
            earlier = history.record(start) if start else None
            own = outside(record.hashes, earlier.hashes) if earlier else NO_KEYS
            found.append(own if len(own) else record.hashes)
    return union(*found)
