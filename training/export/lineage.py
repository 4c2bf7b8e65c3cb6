"""The stages that made a model, read from their runs' folders, with nothing in them that could not be published."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from data_utils.errors import is_url, safe_line
from data_utils.sources.hub import HUB_NAME
from data_utils.sources.named import NAMED_DATASETS
from training.config.commands import TrainConfig
from training.config.fields import Default
from training.config.files import full_path
from training.config.roles import EngineSettings, Role
from training.errors import UserError
from training.export.destination import RECORD
from training.folders.files import damaged, json_object, read_record
from training.folders.layout import ACTOR, ADAPTER, BEST, BEST_RECORD, IDENTITY, LAST, SUMMARY
from training.folders.saved_runs import SavedRun, saved_run
from training.models.loading import ModelSource

_TITLES = {
    "sft": "Supervised fine-tuning",
    "reward": "Reward modelling",
    "sigmoid": "DPO",
    "simpo": "SimPO",
    "gae": "PPO",
}
# They say where and how fast a run worked, or have their own place on the card.
_UNLISTED = re.compile(
    r"^(save|print|offload|enable_(?!ema)|ds_|deepspeed|release|unpin|allow|eval_interval|dataset_module|reward_function$)"
    r"|^environment$|(_timeout|_path|_dir|zero_stage|checkpointing|eval_batch_size|parallel_size)$"
)
_OF_THE_CRITIC = re.compile("critic_.*|cliprange_(value|reward)|gamma|lam")
_IN_THE_TEMPLATE = ("system_prompt", "chat_template_kwargs")
_NEEDS = {declared.name: declared.metadata.get("needs") for declared in fields(TrainConfig)}
_DEFAULTS = {declared.name: declared.default for declared in fields(EngineSettings)}  # an older run lacks some
_HUB_MODEL = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$")


@dataclass
class Stage:
    title: str
    steps: int | None = None
    data: dict[str, int] = field(default_factory=dict)  # training rows, by source
    hub_datasets: list[str] = field(default_factory=list)
    rewards: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    results: dict[str, list[float]] = field(default_factory=dict)  # on held-out rows, before and after


@dataclass
class Lineage:
    base: str
    base_is_on_hub: bool = False
    gap: str = ""  # why the base may have had stages of its own
    stages: list[Stage] = field(default_factory=list)  # the first one first

    def stored(self) -> dict[str, Any]:
        return asdict(self)


class Tracer:
    """Follows each run's starting model. `visited` then names all the models on the way."""

    def __init__(self) -> None:
        self.visited: list[str] = []

    def trace(self, name: str, fingerprint: str | None = None) -> Lineage:
        """`fingerprint` is the model's as a later run found it."""
        folder = Path(full_path(name))
        if not folder.exists() and _HUB_MODEL.fullmatch(name):
            return Lineage(name, base_is_on_hub=True)
        if cached := _HUB_CACHE.search(str(folder)):
            return Lineage("/".join(cached.groups()), base_is_on_hub=True)
        is_loop = str(folder) in self.visited
        self.visited.append(str(folder))
        source = _opened(folder)
        if is_loop or (source and fingerprint and _has_changed(source, fingerprint)):
            return Lineage(public_name(name), gap="It has been replaced since")
        if exported := _exported(folder):
            return exported
        if run := saved_run(str(folder)):
            return self._trace_run(run, (folder.parent if folder.name == ADAPTER else folder).name)
        if source and source.adapter:
            lineage = self.trace(source.adapter.base)
            lineage.stages.append(Stage("A LoRA adapter, whose run's folder was not found"))
            return lineage
        is_lost = source.was_saved_here if source else Path(name).is_absolute()
        return Lineage(public_name(name), gap="No run's folder was found for it" if is_lost else "")

    def _trace_run(self, run: SavedRun, kept: str) -> Lineage:
        """`kept` is the name of the model's folder, which tells PPO's models apart."""
        starts = ["critic_model_name_or_path"] * (kept == "critic") + ["actor_model_name_or_path", "model_name_or_path"]
        start = next((setting for setting in starts if run.settings.get(setting)), None)
        if start is None:
            return Lineage(public_name(run.folder))
        lineage = self.trace(str(run.model(start)), run.fingerprints().get(f"--{start}"))
        try:
            lineage.stages.append(_stage(run, kept))
        except (TypeError, KeyError, AttributeError, ValueError):
            raise damaged(run.folder / SUMMARY, "Restore it from a copy.") from None
        return lineage


def trained_precision(name: str) -> str | None:
    """The --dtype in effect in the run that made this adapter."""
    run = saved_run(full_path(name))
    return _settings_in_effect(run).get("dtype") if run else None


def public_name(name: object) -> str:
    """A Hub name as it is; of a path or a URL, only the last part."""
    text = str(name)
    if is_url(text):
        return safe_line(Path(re.split("[?#]", text)[0]).name.rpartition("@")[2])
    is_on_hub = HUB_NAME.fullmatch(text) and not Path(text).exists()
    return text if is_on_hub else safe_line(Path(text).name or Path.cwd().name)


def _opened(folder: Path) -> ModelSource | None:
    """An earlier stage's model may have been deleted to save space."""
    try:
        return ModelSource(str(folder), "MODEL")
    except UserError:
        return None


def _has_changed(source: ModelSource, fingerprint: str) -> bool:
    has_weights = bool(source.adapter) or any(Path(source.name).glob("*.safetensors"))
    try:
        return has_weights and source.fingerprint() != fingerprint
    except UserError:
        return False


def _exported(folder: Path) -> Lineage | None:
    record = read_record(folder / RECORD)
    try:
        stored = record and record["lineage"]
        return Lineage(**stored | {"stages": [Stage(**stage) for stage in stored["stages"]]}) if stored else None
    except (TypeError, KeyError):
        raise damaged(folder / RECORD, "Restore it from a copy, or remove it.") from None


def _stage(run: SavedRun, kept: str) -> Stage:
    summary = json_object(run.folder / SUMMARY)
    settings = _settings_in_effect(run)
    method = settings.get("advantage") or summary["stage"]
    if method == "dpo":
        method = settings.get("loss_type", "sigmoid")
    stage = Stage(_TITLES.get(method, method.upper()), summary.get("steps"))
    stage.data = _rows_by_source(run)
    stage.hub_datasets = _hub_datasets(settings)
    stage.rewards = _rewards(run)
    stage.settings = _listed(settings)
    before = summary.get("before") or {}
    after = summary.get("after") or {}
    chosen = summary.get("chosen")
    if chosen and kept in (ACTOR, BEST):
        if chosen["step"] != stage.steps:
            stage.title += ", at the step that held-out checks chose"
            stage.steps = chosen["step"]
            after = chosen
    elif chosen and kept == LAST:
        stage.title += ", at its last step, which held-out checks rejected"
    elif kept == BEST:
        after = json_object(run.folder / BEST / BEST_RECORD)
        stage.title += ", at the step with the best held-out reward"
        stage.steps = after.get("step")
    elif kept in ("actor_ema", "critic") and "advantage" in settings:
        stage.title += ", its critic" if kept == "critic" else ", a moving average of the actor"
        after = {}  # those figures are the last actor's
    for name in before.keys() & after.keys():
        if None not in (before[name], after[name]):
            stage.results[name] = [float(before[name]), float(after[name])]
    stage.results = dict(sorted(stage.results.items()))
    return stage


def _rows_by_source(run: SavedRun) -> dict[str, int]:
    """In the summary a relative path looks like a Hub name. Only the latter is the same in config.yaml."""
    stored = [*run.settings.get("data_path", ()), *(run.settings.get("sft_only_data_path") or ())]
    rows: dict[str, int] = {}
    for source in run.data().get("sources", ()):
        name = public_name(source["name"] if source["name"] in stored else Path(source["name"]).name or "a folder")
        rows[name] = rows.get(name, 0) + int(source["train"])
    return rows


def _settings_in_effect(run: SavedRun) -> dict[str, Any]:
    """config.yaml leaves open what the run derived, such as its precision and its length limits."""
    identity = json_object(run.folder / IDENTITY)
    derived = identity.get("settings", {})
    settings = run.settings | {name: value for name, value in derived.items() if value is not None}
    return settings | _lora_settings(settings, run, identity.get("lora_revision", 1))


def _lora_settings(settings: dict[str, Any], run: SavedRun, revision: int) -> dict[str, Any]:
    """LoRA's own rate and scale. A language model that trains nothing else has no other rate."""
    found: dict[str, Any] = {}
    for prefix in ("", "actor_", "critic_"):
        if settings.get(f"{prefix}lora_dim"):
            rate = f"{prefix}learning_rate"
            given: Any = SimpleNamespace(**_DEFAULTS | settings | {rate: run.settings.get(rate, Default(0))})
            lora = Role.of(given, prefix, revision).lora
            assert lora
            found |= {f"{prefix}lora_learning_rate": lora.learning_rate, "lora_alpha": lora.alpha}
            has_head = prefix == "critic_" or json_object(run.folder / SUMMARY).get("stage") == "reward"
            if lora.alone and not has_head:
                found[rate] = None
    return found


def _hub_datasets(settings: dict[str, Any]) -> list[str]:
    """A run stores paths in full, so what looks like a Hub name is one, unless a user's class has taken it."""
    if settings.get("dataset_module"):
        return []
    names = [*settings.get("data_path", ()), *(settings.get("sft_only_data_path") or ())]
    names.append(settings.get("unsupervised_dataset_name") or "")
    names = [NAMED_DATASETS[name].hub_name or name if name in NAMED_DATASETS else name for name in names]
    return [parts[1] for name in names if (parts := HUB_NAME.fullmatch(name)) and name != "local/jsonfile"]


def _rewards(run: SavedRun) -> list[str]:
    rewards = [f"the function {public_name(function)}" for function in run.settings.get("reward_function") or ()]
    if environment := run.settings.get("environment"):
        rewards.append(f"episodes in the environment {public_name(environment)}")
    model = run.model("reward_model_name_or_path") or run.model("critic_model_name_or_path")
    if model and run.settings.get("reward_model_weight") != 0:
        own_run = saved_run(model)
        sources = _rows_by_source(own_run) if own_run else {}
        rewards.append(f"the model {public_name(model)}" + (f", trained on {', '.join(sources)}" if sources else ""))
    return rewards


def _listed(settings: dict[str, Any]) -> dict[str, str]:
    """Those that were set and had an effect on the weights."""
    idle = {name for name, needed in _NEEDS.items() if needed and not settings.get(needed)}
    if settings.get("advantage", "gae") != "gae":
        idle.update(name for name in settings if _OF_THE_CRITIC.fullmatch(name))
    listed = {}
    for name, value in settings.items():
        if value is None or value is False or name in idle or _UNLISTED.search(name):
            continue
        items = value if isinstance(value, list) else [value]
        words = [public_name(item) if "/" in str(item) else str(item) for item in items]
        listed[name] = "(in the chat template)" if name in _IN_THE_TEMPLATE else " ".join(words)
    return listed
