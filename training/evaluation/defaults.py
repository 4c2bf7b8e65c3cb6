"""What `eval` takes from the run that made its model: the data, the baseline, the reward and the sampling."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from training.config.data import DataSettings, DedupSettings, SplitSettings
from training.config.environments import EnvironmentSettings, environment_name
from training.config.evaluation import DEFAULT_ACTOR, EvalConfig
from training.config.fields import Values
from training.config.files import MODEL_SETTINGS, full_path
from training.config.rewards import FunctionName, RewardModelSettings
from training.config.run import DEFAULT_OUTPUT
from training.errors import UserError
from training.evaluation.verdict import audit_of, doubt
from training.folders.adapters import holds_model
from training.folders.layout import BEST, LAST
from training.folders.saved_runs import SavedRun, earlier_data, inherited_data, is_trusted, saved_run
from training.folders.swap import finish_swaps

logger = logging.getLogger(__name__)

_GRPO_RUN = f"{DEFAULT_OUTPUT}/grpo"
_MODEL = "reward_model_name_or_path"
_FUNCTIONS = "reward_function"
_SAMPLING = ("max_prompt_seq_len", "max_answer_seq_len", "temperature", "top_p")
_TEMPLATE = ("chat_template", "chat_template_kwargs", "system_prompt")
_SPLITTING = [each.name for kind in (SplitSettings, DedupSettings) for each in fields(kind) if each.name != "data_path"]


class Provenance(NamedTuple):
    """What the model's run says beyond its settings."""

    trained_on_judge: bool  # on all of it, or on a part
    notes: list[str]  # what limits the result's meaning
    fingerprints: dict[str, str]  # by their full paths, of the run's starting models as it found them
    names_baseline: bool
    answer_limit: int | None  # that a PPO run had
    chose_template: bool  # so the model that it started from was saved with another
    names_split: bool


def model_folder(name: str) -> str:
    """The folder of a `train` or PPO run stands for its actor."""
    path = Path(os.path.expanduser(name))
    finish_swaps(path)
    inner = next((each for each in (".", "actor", "ppo/actor", "grpo/actor") if holds_model(path / each)), ".")
    return name if inner == "." else str(Path(name, inner))


def named_model(given: Values) -> str:
    """The folder of the model that is `given`. By default it is PPO's actor, or GRPO's where only that has run."""
    has_only_grpo = Path(_GRPO_RUN).is_dir() and not Path(DEFAULT_ACTOR).parent.exists()
    return model_folder(given.get("model_name_or_path", _GRPO_RUN if has_only_grpo else DEFAULT_ACTOR))


def eval_settings(given: Values) -> tuple[EvalConfig, Provenance]:
    """Fills in what was not `given` from the model's run."""
    model = named_model(given)
    saved = saved_run(model)
    run = saved.settings if saved else {}
    if model.startswith((f"{DEFAULT_OUTPUT}/", "/", ".", "~")) and not Path(full_path(model)).exists():
        raise UserError(f"The model {model} does not exist. Train it first, or name another with --model_name_or_path.")
    if not holds_model(Path(full_path(model))) and holds_model(Path(full_path(model), "sft")):
        raise UserError(f"The run in {model} has not finished PPO. Resume it, or name {Path(model, 'sft')}.")
    start = saved and (saved.model("actor_model_name_or_path") or saved.model("model_name_or_path"))
    picks = given.get("best_of", 1) > 1
    baseline = given.get("baseline_model_name_or_path", None if given.get("alone") else model if picks else start)
    baseline = baseline and model_folder(baseline)
    if given.get("judge") and not baseline:
        raise UserError(
            "--judge compares two answers, and there is no baseline. Name one with --baseline_model_name_or_path, "
            "or score one model's answers with --reward_model_name_or_path."
        )
    trained_on = _reward_of(saved) if saved else {}
    values = {name: run[name] for name in _SAMPLING if name in run}
    if given.get("temperature") == 0:
        values.pop("top_p", None)
    values |= _default_environment(given, run, model)
    has_environment = bool((values | given).get("environment"))
    values |= _default_reward(given, trained_on, model, saved.folder if saved else None, has_environment)
    values |= _data(given, run, [name for name in (model, baseline or start) if name])
    values |= given
    values.update(model_name_or_path=model, baseline_model_name_or_path=baseline)
    config = EvalConfig(**values)

    same_judge = bool(_parts(vars(config)) & _parts(trained_on))
    notes = []
    if (same_judge or picks) and baseline and not (config.judge or _is_verifiable(config)):
        optimised = "The answers were picked by this reward" if picks else "The model was trained on this reward"
        notes.append(
            f"{optimised}, so a win may only show that reward's faults. "
            "Read the answers, or name an independent --judge."
        )
    if moved := [key for key in _SPLITTING if key in given and key in run and run[key] != given[key]]:
        notes.append(f"The model's run had another --{moved[0]}, so these are not the prompts that it held out.")
    if saved and not config.all_rows and _was_picked(Path(model).name, saved):
        notes.append(f"{Path(model).name} was picked on held-out prompts, so its lead on them is overstated.")
    for name in dict.fromkeys(filter(None, (config.judge, config.reward_model_name_or_path))):
        if (audit := audit_of(name)) and (message := doubt(audit)):
            notes.append(f"{name}: {message}")
    fingerprints = _fingerprints(saved) if saved else {}
    answer_limit = saved.data().get("max_answer_length") if saved else None
    names_baseline = "baseline_model_name_or_path" in given
    chose_template = any(run.get(name) is not None for name in _TEMPLATE)
    names_split = any(key in given for key in _SPLITTING)
    return config, Provenance(
        same_judge or picks, notes, fingerprints, names_baseline, answer_limit, chose_template, names_split
    )


def _was_picked(name: str, run: SavedRun) -> bool:
    """`actor` was, if it is not the last step's."""
    return name == BEST or (name == "actor" and holds_model(run.folder / LAST))


def _is_verifiable(config: EvalConfig) -> bool:
    return not config.reward_model_name_or_path and config.reward_function in (["math"], ["exact"])


def _fingerprints(run: SavedRun) -> dict[str, str]:
    stored = run.fingerprints()
    models = {f"--{setting}": run.model(setting) for setting in MODEL_SETTINGS}
    return {full_path(name): stored[flag] for flag, name in models.items() if name and flag in stored}


def _reward_of(saved: SavedRun) -> Values:
    """The reward that a PPO run was trained on; nothing for other runs."""
    run = saved.settings
    if "actor_model_name_or_path" not in run:
        return {}
    reward = {each.name: run[each.name] for each in fields(RewardModelSettings) if run.get(each.name) is not None}
    model = saved.model(_MODEL) or saved.model("critic_model_name_or_path")
    if model and run.get("reward_model_weight") != 0:
        reward[_MODEL] = model
    return reward


def _functions(reward: Values) -> list[str]:
    return [FunctionName.of(given).from_any_folder() for given in reward.get(_FUNCTIONS) or ()]


def _parts(reward: Values) -> set[object]:
    return {*_functions(reward), *([full_path(reward[_MODEL])] if reward.get(_MODEL) else [])}


def _default_environment(given: Values, run: Values, model: str) -> Values:
    """The run's own, with its limits, unless another is given."""
    if not run.get("environment"):
        return {}
    own = environment_name(run["environment"]).from_any_folder()
    if "environment" in given and environment_name(given["environment"]).from_any_folder() != own:
        return {}
    if "environment" not in given and not is_trusted(own):
        raise UserError(
            f"{model} was trained with --environment {own}, which is not run unasked. If you trust it, pass that flag."
        )
    return {each.name: run[each.name] for each in fields(EnvironmentSettings) if each.name in run}


def _default_reward(
    given: Values, trained_on: Values, model: str, folder: Path | None, has_environment: bool
) -> Values:
    if _MODEL in given or (_FUNCTIONS in given and _functions(given) != _functions(trained_on)):
        takes_column = {"math", "exact"} & set(_functions(given)) and "data_path" not in given
        return {"reward_column": trained_on.get("reward_column")} if takes_column else {}
    foreign = [name for name in _functions(trained_on) if FunctionName.of(name).source and not is_trusted(name)]
    if foreign and _FUNCTIONS not in given:
        raise UserError(
            f"{model} was trained with --reward_function {' '.join(trained_on[_FUNCTIONS])}, which is not run unasked. "
            "If you trust it, pass the same flag; or name another judge with --reward_model_name_or_path."
        )
    if trained_on or has_environment:
        left_out = (_MODEL, "reward_label", "reward_model_input") if given.get("reward_model_weight") == 0 else ()
        return {name: value for name, value in trained_on.items() if name not in left_out}
    if folder and folder.name != "reward" and saved_run(beside := str(folder.with_name("reward"))):
        return {_MODEL: beside}
    if given.get("judge") and given.get("best_of", 1) == 1:
        return {}
    if "data_path" in given and not given.get("judge"):
        return {_FUNCTIONS: ["math"]}  # as in `grpo`
    raise UserError(
        f"{model} has no reward of its own. Give --reward_function (such as math), --environment or "
        "--reward_model_name_or_path."
    )


def _data(given: Values, run: Values, models: list[str]) -> Values:
    if given.get("all_rows"):
        if "data_path" not in given:
            raise UserError("--all_rows needs --data_path, with prompts that no stage was trained on.")
        if idle := [key for key in _SPLITTING if key in given]:
            raise UserError(f"--{idle[0]} has no effect with --all_rows, which splits nothing. Leave one out.")
        return {}
    names = {each.name for each in fields(DataSettings)} & {each.name for each in fields(EvalConfig)}
    own = {name: value for name, value in given.items() if name in names}
    shares = [float(share) for share in str(run.get("data_split") or "1,1,1").split(",")]
    last = max(index for index, share in enumerate(shares) if share)
    inherited = inherited_data(DataSettings(**own), own, earlier_data(models), last) | own
    if not inherited.get("data_path"):
        logger.info("Using the built-in synthetic example. --data_path names your own data.")
    return {name: value for name, value in inherited.items() if name in names}
