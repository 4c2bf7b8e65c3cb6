"""The names in a run's folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from training.config.run import RunSettings

RUN_CONFIG = "config.yaml"
SUMMARY = "summary.json"
IDENTITY = "identity.json"
METRICS = "metrics.jsonl"
WINDOWS = "d3_windows.jsonl"
EXPERT_LOAD = "expert_load.jsonl"
SAMPLES = "samples.jsonl"
WARNINGS = "warnings.jsonl"
DATA = "data.json"
TIMES = "times.json"
AUDIT = "audit.json"
SUSPECTS = "suspect_rows.jsonl"
COMPARISONS = "comparisons.json"  # which `eval` adds to a finished run
REPORT = "report.html"
LOGS = (METRICS, WINDOWS, EXPERT_LOAD, SAMPLES, WARNINGS)
RECORDS = (DATA, TIMES, COMPARISONS, AUDIT, SUSPECTS)
RUN_FILES = (RUN_CONFIG, IDENTITY, SUMMARY, REPORT, *LOGS, *RECORDS)
QUOTING = (SAMPLES, WARNINGS, DATA, AUDIT, COMPARISONS, SUMMARY, SUSPECTS)  # these may hold text of the data
TRACKER_IDS = {"enable_wandb": "wandb_run_id", "enable_mlflow": "mlflow_run_id"}

STAGES = ("sft", "reward", "ppo")
ACTOR = "actor"
LAST = "actor_last"
BEST = "actor_best"
BEST_RECORD = "best.json"
ADAPTER = "adapter"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_SETTINGS = "d3rlhf.json"
PPO_MODELS = (ACTOR, BEST, LAST, "actor_ema", "critic")
SEEN_PROMPTS = "seen_prompts.arrow"
KEPT_ANSWERS = "held_out_answers.json"
VOCABULARIES = ("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
CHECKPOINTS = "checkpoints"
CHECKPOINT_MANIFEST = "checkpoint.json"
CHECKPOINT_NAME = re.compile(r"step-(\d+)(?:-update-(\d+))?")
TENSORBOARD = "tensorboard"

FILE_LIST = ".d3rlhf-files.json"
JOURNAL = ".d3rlhf-swap.json"
LOCK = ".lock"
NEW_RUN = ".new_run"  # where a run works while the one that it will replace is still in place
PREVIOUS_RUN = ".previous_run"  # where the first release put the run that it was replacing
SAVING = ".saving"
REMOVING = ".removing"
PROBE = ".probe"
FOR_VLLM = ".vllm"
SCRATCH = (SAVING, PROBE, FOR_VLLM, *(f"{CHECKPOINTS}/{name}" for name in (SAVING, REMOVING, ".universal")))


def is_stage_path(setting: str) -> bool:
    """Whether a setting may name a stage's folder."""
    return setting.endswith(("output_dir", "model_name_or_path"))


def final_path(path: str, output_dir: str) -> str:
    """Where `path` will be once the run that works in `output_dir` has taken its place."""
    working = Path(os.path.expanduser(output_dir)).resolve()
    resolved = Path(os.path.expanduser(path)).resolve()
    for folder in (working, *working.parents):
        if folder.name == NEW_RUN and resolved.is_relative_to(folder):
            return final_path(str(folder.parent / resolved.relative_to(folder)), str(folder.parent))
    return path


def with_final_paths(config: RunSettings) -> RunSettings:
    """The settings as they are stored and sent to trackers, with no path through a hidden folder."""
    paths = {name: path for name, path in vars(config).items() if path and is_stage_path(name)}
    return config.changed(**{name: final_path(path, config.output_dir) for name, path in paths.items()})


def tracker_files(settings: Mapping[str, object]) -> list[str]:
    """The files in which a run with these settings keeps its trackers' ids."""
    return [name for flag, name in TRACKER_IDS.items() if settings.get(flag)]


def is_plain_name(name: object) -> bool:
    """Whether a name from a stored list stays below the folder that holds the list."""
    return isinstance(name, str) and "\0" not in name and not {"", ".", ".."} & set(name.split("/"))
