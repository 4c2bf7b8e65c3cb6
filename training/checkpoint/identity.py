"""What decides a run's result. A run resumes only if all of it is unchanged."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from training.config.fields import default_of
from training.config.run import RunSettings
from training.folders.run_folder import RunFolder

Config = TypeVar("Config", bound=RunSettings)
Identity = dict[str, Any]  # as identity.json and a checkpoint store it

# These change speed, memory or what is written, and not the weights.
_FREE = (
    "output_dir", "overwrite", "resume", "save_steps", "save_total_limit", "allow_pickle",
    "data_output_path", "ds_config_dir", "deepspeed_config", "eval_interval", "per_device_eval_batch_size",
    "print_loss", "print_answers", "print_answers_interval", "enable_tensorboard", "tensorboard_path",
    "enable_wandb", "enable_mlflow",
    "gradient_checkpointing", "actor_gradient_checkpointing", "critic_gradient_checkpointing",
    "offload_reference_model", "offload_reward_model", "unpin_actor_parameters", "release_inference_cache",
)  # fmt: skip
# These count by what they lead to: the content of files, which may move, and the global batch.
_INDIRECT = (
    "data_path", "sft_only_data_path", "dataset_module", "unsupervised_dataset_name", "dtype",
    "model_name_or_path", "actor_model_name_or_path", "critic_model_name_or_path",
    "reward_model_name_or_path", "reward_function",
    "per_device_train_batch_size", "per_device_training_batch_size", "per_device_generation_batch_size",
    "gradient_accumulation_steps", "generation_batches",
)  # fmt: skip
# A run that resumes keeps these as it started with them, whatever the defaults have become since.
_DERIVED = ("data_split", "max_seq_len", "max_prompt_seq_len", "max_answer_seq_len", "cliprange_reward")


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
        del settings["cliprange_reward"]  # it has no effect, whatever a checkpoint holds for it
    return {"settings": settings | {"dtype": dtype}, "contents": contents, "zero": zero, "batches": asdict(batches)}


def differences(before: Identity, now: Identity, config: RunSettings) -> list[str]:
    """What has changed, in words for the user."""
    defaults = {declared.name: default_of(declared) for declared in fields(config)}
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
        for key in before["zero"] | now["zero"]
        if before["zero"].get(key) != now["zero"].get(key)
    ]
    # Many settings change the data's fingerprint, and are the better clue.
    changed = [
        flag
        for flag in before["contents"] | now["contents"]
        if before["contents"].get(flag) != now["contents"].get(flag)
    ]
    return found or [f"the content of {flag} differs" for flag in changed]


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def resumed_identity(config: RunSettings, folder: RunFolder) -> Identity:
    """Empty unless the run goes on with an earlier one. With --overwrite, a finished one may be about to go."""
    if not config.resume or (config.overwrite and folder.finished_summary()):
        return {}
    return folder.identity() or {}


def with_earlier_values(config: Config, earlier: Mapping[str, Any]) -> Config:
    """Fills the settings that were left to be derived."""
    names = [name for name in _DERIVED if getattr(config, name, 0) is None and earlier.get(name) is not None]
    if not getattr(config, "has_critic", True):
        names = [name for name in names if name != "cliprange_reward"]
    return replace(config, **{name: earlier[name] for name in names})
