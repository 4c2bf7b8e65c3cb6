"""What `eval` takes from the run that made its model: the data, the baseline, the reward and the sampling."""

import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from training.config.groups import DEFAULT_OUTPUT, DataSettings, DedupSettings, SplitSettings
from training.config.judging import DEFAULT_ACTOR, EvalConfig
from training.config.resolve import saved_run, with_inherited_data
from training.config.rewards import RewardModelSettings, split_function
from training.config.yaml_files import full_path
from training.errors import UserError

logger = logging.getLogger(__name__)

Values = dict[str, Any]
_MODEL, _FUNCTIONS = "reward_model_name_or_path", "reward_function"
_SAMPLING = ("max_prompt_seq_len", "max_answer_seq_len", "temperature")
_SPLITTING = [each.name for kind in (SplitSettings, DedupSettings) for each in fields(kind) if each.name != "data_path"]


class Provenance(NamedTuple):
    trained_on_judge: bool  # on all of it, or on a part
    notes: list[str]  # what limits the result's meaning


def model_folder(name: str) -> str:
    """The folder of a `train` or PPO run stands for its actor."""
    path = Path(os.path.expanduser(name))
    inner = next((each for each in (".", "actor", "ppo/actor") if (path / each / "config.json").is_file()), ".")
    return name if inner == "." else str(Path(name, inner))


def was_trained_on(model: str, sources: Sequence[str]) -> bool:
    """Whether the run that made a model had one of these sources, going by their names."""
    return bool(set(map(full_path, sources)) & set(map(full_path, (saved_run(model) or {}).get("data_path", ()))))


def eval_settings(given: Values) -> tuple[EvalConfig, Provenance]:
    model = model_folder(given.get("model_name_or_path", DEFAULT_ACTOR))
    run = saved_run(model) or {}
    if model.startswith((f"{DEFAULT_OUTPUT}/", "/", ".", "~")) and not Path(full_path(model)).exists():
        raise UserError(f"The model {model} does not exist. Train it first, or name another with --model_name_or_path.")
    folder = Path(full_path(model))
    folder = folder if (folder / "summary.json").is_file() else folder.parent
    start = _where_it_is_now(run.get("actor_model_name_or_path") or run.get("model_name_or_path"), run, folder)
    if not (baseline := given.get("baseline_model_name_or_path", start)):
        raise UserError(f"No finished run says what {model} started from. Give --baseline_model_name_or_path.")
    baseline = model_folder(baseline)
    trained_on = _reward_of(run, folder)
    values = {name: run[name] for name in _SAMPLING if name in run}
    values |= _default_reward(given, trained_on, model, folder if run else None)
    values |= _data(given, run, [model, baseline])
    values |= given
    values.update(model_name_or_path=model, baseline_model_name_or_path=baseline)
    config = EvalConfig(**values)

    same_judge = bool(_parts(vars(config)) & _parts(trained_on))
    notes = []
    if same_judge:
        notes.append(
            "The model was trained on this reward, so a win may only show that it has learnt the reward's faults. "
            "Read the answers, or judge with another reward."
        )
    if config.all_rows and was_trained_on(model, config.data_path):
        notes.append("The model's run had this data too, so --all_rows includes prompts that it was trained on.")
    elif not config.all_rows and not run:
        notes.append(f"No finished run says what {model} was trained on, so these prompts may not be new to it.")
    elif not config.all_rows and (moved := [key for key in _SPLITTING if key in run and run[key] != vars(config)[key]]):
        notes.append(f"The model's run had another --{moved[0]}, so on the same data it may know these prompts.")
    if Path(model).name == "actor_best" and not config.all_rows:
        notes.append("actor_best was picked by its reward on held-out prompts, so its lead on them is overstated.")
    return config, Provenance(same_judge, notes)


def _where_it_is_now(name: str | None, run: Values, folder: Path) -> str | None:
    """A model that lay beside the run's folder has been moved or copied with it."""
    then = Path(run.get("output_dir", ".")).parent
    if name and Path(name).is_absolute() and Path(name).is_relative_to(then):
        now = folder.parent / Path(name).relative_to(then)
        return str(now) if (now / "config.json").is_file() else name
    return name


def _reward_of(run: Values, folder: Path) -> Values:
    """The reward that a PPO run was trained on; nothing for other runs."""
    if "actor_model_name_or_path" not in run:
        return {}
    reward = {each.name: run[each.name] for each in fields(RewardModelSettings) if run.get(each.name) is not None}
    model = run.get(_MODEL) or run.get("critic_model_name_or_path")
    if model and run.get("reward_model_weight") != 0:
        reward[_MODEL] = _where_it_is_now(model, run, folder)
    return reward


def _functions(reward: Values) -> list[tuple[str, str]]:
    return [(full_path(str(path)), name) for path, name in map(split_function, reward.get(_FUNCTIONS) or ())]


def _parts(reward: Values) -> set[object]:
    return {*_functions(reward), *([full_path(reward[_MODEL])] if reward.get(_MODEL) else [])}


def _default_reward(given: Values, trained_on: Values, model: str, folder: Path | None) -> Values:
    if _MODEL in given or (_FUNCTIONS in given and _functions(given) != _functions(trained_on)):
        return {}
    if _FUNCTIONS in trained_on and _FUNCTIONS not in given:
        raise UserError(
            f"{model} was trained with --reward_function {' '.join(trained_on[_FUNCTIONS])}, which is not run unasked. "
            "If you trust it, pass the same flag; or name another judge with --reward_model_name_or_path."
        )
    if trained_on:
        left_out = (_MODEL, "reward_label", "reward_model_input") if given.get("reward_model_weight") == 0 else ()
        return {name: value for name, value in trained_on.items() if name not in left_out}
    if folder and folder.name != "reward" and saved_run(beside := str(folder.with_name("reward"))):
        return {_MODEL: beside}
    raise UserError(f"{model} has no reward of its own. Give --reward_model_name_or_path or --reward_function.")


def _data(given: Values, run: Values, models: list[str]) -> Values:
    if given.get("all_rows"):
        if "data_path" not in given:
            raise UserError("--all_rows needs --data_path, with prompts that no stage was trained on.")
        if idle := [key for key in _SPLITTING if key in given]:
            raise UserError(f"--{idle[0]} has no effect with --all_rows, which splits nothing. Leave one out.")
        return {}
    names = {each.name for each in fields(DataSettings)} & {each.name for each in fields(EvalConfig)}
    own = {name: value for name, value in given.items() if name in names}
    shares = [float(share) for share in str(run.get("data_split", "1,1,1")).split(",")]
    last = max(index for index, share in enumerate(shares) if share)
    inherited = with_inherited_data(DataSettings(**own), own, models, last)
    if not inherited.get("data_path"):
        logger.info("Using the built-in synthetic example. --data_path names your own data.")
    return {name: value for name, value in inherited.items() if name in names}
