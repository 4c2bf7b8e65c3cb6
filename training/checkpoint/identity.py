"""What decides a run's result, and where a stage starts: at its beginning, at a checkpoint, or not at all.

A run resumes only if all of its identity is unchanged.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

from training.checkpoint.store import Checkpoint, CheckpointStore
from training.config.fields import Default, DefaultChoice, default_of
from training.config.ppo import FOR_THE_CRITIC
from training.config.roles import LORA_REVISION
from training.config.run import RunSettings
from training.engine.ranks import Ranks
from training.errors import ChangedRunError, UserError
from training.folders.files import json_object
from training.folders.layout import CHECKPOINTS, IDENTITY, RUN_CONFIG, STAGES
from training.folders.run_folder import RunFolder

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=RunSettings)
Identity = dict[str, Any]  # as identity.json and a checkpoint store it

# These change speed, memory or what is written, and not the weights.
_FREE = (
    "output_dir", "overwrite", "resume", "save_steps", "save_total_limit", "allow_pickle",
    "data_output_path", "ds_config_dir", "deepspeed_config", "eval_interval", "per_device_eval_batch_size",
    "print_loss", "print_answers", "print_answers_interval", "enable_tensorboard", "tensorboard_path",
    "enable_wandb", "enable_mlflow", "reward_timeout", "tool_timeout",
    "sequence_parallel_size", "gradient_checkpointing", "actor_gradient_checkpointing", "critic_gradient_checkpointing",
    "offload_reference_model", "offload_reward_model", "unpin_actor_parameters", "release_inference_cache",
    "vllm_server", "vllm_server_timeout", "async_rollouts",  # other answers, but a run must outlive its server
)  # fmt: skip
# These count by what they lead to: the content of files, which may move, and the global batch.
_INDIRECT = (
    "data_path", "sft_only_data_path", "dataset_module", "unsupervised_dataset_name", "dtype", "chat_template",
    "model_name_or_path", "actor_model_name_or_path", "critic_model_name_or_path", "d3_target",
    "reward_model_name_or_path", "reward_function", "reward_column", "reward_pattern", "environment",
    "per_device_train_batch_size", "per_device_training_batch_size", "per_device_generation_batch_size",
    "gradient_accumulation_steps", "generation_batches",
)  # fmt: skip
# A run that resumes keeps these as it started with them, whatever the defaults have become since.
_DERIVED = ("data_split", "max_seq_len", "max_prompt_seq_len", "max_answer_seq_len", "cliprange_reward")
# What a run had that began before these settings existed.
_BEFORE_THEY_EXISTED = {"reward_loss": "pairwise", "negative_weight": 0.0}
# Its numbers where no flag gives one now, since their defaults have changed.
_NUMBERS_OF_RELEASE_1 = ("learning_rate", "actor_learning_rate", "critic_learning_rate", "kl_coef", "lam")


@dataclass(frozen=True)
class Batches:
    """Global batch sizes, by the flags whose product gives one replica's share."""

    sizes: dict[str, int]
    replicas: int  # what those products were multiplied by

    @classmethod
    def of(cls, products: dict[str, int], replicas: int, earlier: dict[str, Any] | None = None) -> "Batches":
        """The flags of an `earlier` start give its batches again, on any number of ranks."""
        if earlier:
            again = cls.of(products, earlier["replicas"])
            if again.sizes == earlier["sizes"] or cls.of(products, replicas).sizes != earlier["sizes"]:
                return again
        return cls({flags: product * replicas for flags, product in products.items()}, replicas)


def identity_of(
    config: RunSettings, dtype: str, contents: dict[str, str], zero: dict[str, Any], batches: Batches
) -> Identity:
    """`contents` has a fingerprint for each flag that names data or a model, and `zero` has keys of DeepSpeed's."""
    settings = {name: value for name, value in asdict(config).items() if name not in (*_FREE, *_INDIRECT)}
    if not getattr(config, "has_critic", True):
        # They have no effect, whatever a checkpoint holds for them.
        settings = {name: value for name, value in settings.items() if name not in FOR_THE_CRITIC}
    return {"settings": settings | {"dtype": dtype}, "contents": contents, "zero": zero, "batches": asdict(batches)}


def differences(before: Identity, now: Identity, config: RunSettings) -> list[str]:
    """What has changed, in words for the user."""
    defaults = {declared.name: default_of(declared) for declared in fields(config)} | _BEFORE_THEY_EXISTED
    found = [
        f"--{name} was {_shown(earlier)} and is {_shown(value)}"
        for name, value in now["settings"].items()
        if (earlier := before["settings"].get(name, defaults[name])) != value
    ]
    found += [
        f"{flags} gave {earlier} rows over all ranks and gives {rows}"
        for flags, rows in now["batches"]["sizes"].items()
        if (earlier := before["batches"]["sizes"].get(flags)) != rows
    ]
    found += [
        f"ZeRO's {key} was {_shown(before['zero'].get(key))} and is {_shown(now['zero'].get(key))}"
        for key in _changed_keys(before["zero"], now["zero"])
    ]
    # Many settings change the data's fingerprint, and are the better clue.
    template = " (or that of --chat_template)" if getattr(config, "chat_template", None) else ""
    return found or [
        f"the content of {flag}{template if flag == '--data_path' else ''} differs"
        for flag in _changed_keys(before["contents"], now["contents"])
    ]


def _changed_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [key for key in before | now if before.get(key) != now.get(key)]


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def resumed_identity(config: RunSettings, folder: RunFolder) -> Identity:
    """Empty unless the run goes on with an earlier one. With --overwrite, a finished one may be about to go."""
    if not config.resume or (config.overwrite and folder.finished_summary()):
        return {}
    return folder.identity() or {}


def lora_revision(config: RunSettings, folder: RunFolder) -> int:
    """That of the run which is resumed, or today's. A stage of `train` that has not begun has the whole run's."""
    earlier = resumed_identity(config, folder)
    if config.resume and not earlier and folder.home.name in STAGES:
        pipeline = json_object(folder.home.parent / IDENTITY)
        earlier = pipeline if "batches" in pipeline and "settings" not in pipeline else {}
    return earlier.get("lora_revision", 1) if earlier else LORA_REVISION


def with_former_defaults(config: Config) -> Config:
    """A run that release 0.1.0 began keeps its numbers, its order and its loss, however often it resumes.

    It comes before the run's `RunFolder`, which writes the config that it is given.
    """
    if not config.resume:
        return config
    folder = RunFolder(config)
    order = (folder.identity() or {}).get("settings", {}).get("data_order")
    if order and isinstance(getattr(config, "data_order", None), DefaultChoice):
        config = _filled(config, {"data_order": order})  # its launch script may have chosen another
    if not (identity := resumed_identity(config, folder)):
        return config
    earlier = identity.get("settings") or folder.settings() or {}  # `train` has them only in its config.yaml
    is_of_release_1 = identity.get("lora_revision", 1) == 1
    values: dict[str, Any] = {}
    if is_of_release_1:
        left_out = [name for name in _NUMBERS_OF_RELEASE_1 if isinstance(getattr(config, name, 0), Default | None)]
        values |= {name: Default(earlier[name]) for name in left_out if earlier.get(name) is not None}
    if (is_of_release_1 or "reward_loss" not in earlier) and isinstance(getattr(config, "negative_weight", 0), Default):
        values |= {name: earlier.get(name, then) for name, then in _BEFORE_THEY_EXISTED.items()}
    return _filled(config, values)


def with_earlier_values(config: Config, earlier: Mapping[str, Any]) -> Config:
    """Fills the settings that were left to be derived."""
    names = [name for name in _DERIVED if getattr(config, name, 0) is None and earlier.get(name) is not None]
    if getattr(config, "dtype", None) == "auto" and "dtype" in earlier:
        names.append("dtype")
    return _filled(config, {name: earlier[name] for name in names})


def _filled(config: Config, values: dict[str, Any]) -> Config:
    if not getattr(config, "has_critic", True):
        values = {name: value for name, value in values.items() if name not in FOR_THE_CRITIC}
    return replace(config, **values)


class Start(NamedTuple):
    identity: Identity
    finished: dict[str, Any] | None = None  # the summary of a run that has nothing left to do
    checkpoint: Checkpoint | None = None
    damaged: Sequence[str] = ()  # the checkpoints after that one


def find_start(
    config: RunSettings, folder: RunFolder, ranks: Ranks, identify: Callable[[Identity | None], Identity]
) -> Start:
    """Also settles whether `folder` works aside. All ranks call it together.

    `identify` gives this run's identity, with the global batches of an earlier start if there is one.
    """
    folder.is_aside = ranks.on_main(lambda: folder.is_aside)  # another node's folder may be its own
    start = _resumed(config, folder, ranks, identify) if config.resume else Start(identify(None))
    _check_ranks_agree(start.identity, config, ranks)
    if not (start.finished or start.checkpoint):
        folder.is_aside = ranks.on_main(folder.holds_work)
    return start


def _resumed(
    config: RunSettings, folder: RunFolder, ranks: Ranks, identify: Callable[[Identity | None], Identity]
) -> Start:
    if finished := ranks.on_main(folder.finished_summary):
        earlier = ranks.on_main(folder.identity)
        start = Start(identify(earlier), finished)
    else:
        checkpoint, damaged = CheckpointStore(folder.path / CHECKPOINTS, ranks).newest()
        earlier = checkpoint.state["run"] if checkpoint else None
        if not (earlier or config.overwrite):  # it starts again, and other settings must not cost a model
            earlier = ranks.on_main(lambda: folder.identity() if folder.replaces_work() else None)
        start = Start(identify(earlier), None, checkpoint, damaged)
    if not (earlier and (changes := differences(earlier, start.identity, config))):
        return start
    if finished and config.overwrite:
        return Start(identify(None))
    raise ChangedRunError(
        f"The run in {folder.path} cannot be resumed: {'; '.join(changes)}. "
        f"Put that back, as --config {folder.path / RUN_CONFIG} does; "
        "or start again with --overwrite in place of --resume."
    )


def _check_ranks_agree(identity: Identity, config: RunSettings, ranks: Ranks) -> None:
    """With node-local files, a node may have an older copy of the data."""
    first, *others = ranks.each(lambda: identity)
    for rank, other in enumerate(others, start=1):
        if changes := differences(first, other, config):
            raise UserError(
                f"Rank {rank} has another run than rank 0: {'; '.join(changes)}. "
                "Give every node the same flags, and the same copy of the data and the models."
            )


def log_start(start: Start, config: RunSettings, folder: RunFolder, replicas: int) -> None:
    """Says whatever differs from a plain first start."""
    if start.finished:
        logger.info("  %s is finished already", folder.path)
        return
    if start.checkpoint:
        logger.info("  resuming from %s", start.checkpoint.folder)
    elif config.resume:
        logger.info("  %s has no checkpoint, so the run starts from its beginning", folder.path)
    if folder.is_aside:
        logger.info("  the old run stays in place until this one, in %s, has finished", folder.path)
    batches = start.identity["batches"]
    if batches["replicas"] != replicas:
        message = "  the global batch of %d rows is kept, and is now shared by %d in place of %d"
        logger.info(message, next(iter(batches["sizes"].values())), replicas, batches["replicas"])
