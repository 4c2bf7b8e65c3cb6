"""The groups of settings that the commands are made of."""

from dataclasses import dataclass
from typing import Literal

from data_utils.dedup.config import LAYERS, DedupRequest, dedup_request
from training.config.fields import Settings, setting
from training.config.rewards import RewardSettings
from training.config.scale import (
    ActorCriticSettings,
    CheckpointSettings,
    EngineSettings,
    ModelSettings,
    RolloutSettings,
    no_effect,
)
from training.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_OUTPUT = "output"
_FOR_THE_CRITIC = (
    "critic_learning_rate", "critic_weight_decay", "critic_gradient_checkpointing", "critic_dropout",
    "critic_lora_dim", "cliprange_value", "cliprange_reward", "gamma", "lam",
)  # fmt: skip


@dataclass(kw_only=True)
class SplitSettings(Settings):
    """What must agree between the stages for their shares to be disjoint."""

    data_path: list[str] = setting(["example"], "files, folders, globs, registered names or Hub names")
    data_split: str | None = setting(
        None,
        "shares of the prompts for SFT, reward and PPO (default: 2,4,4 of the pairs; "
        "no share for a stage that cannot or will not run)",
    )
    data_seed: int = setting(1234, "seed of the split; apart from --seed, which therefore cannot mix the phases")
    eval_fraction: float = setting(0.1, "share of each phase's prompts that is held out", at_least=0, below=1)


@dataclass(kw_only=True)
class SourceSettings(Settings):
    """How the sources are read and mixed."""

    sft_only_data_path: list[str] | None = setting(None, "more sources, whose rows all go to SFT")
    data_weights: list[float] | None = setting(
        None, "each source's proportion of the training rows: those of --data_path, then the SFT-only ones", above=0
    )
    data_columns: list[str] | None = setting(None, "ROLE=COLUMN pairs, such as prompt=question chosen=answer")
    data_encoding: str | None = setting(None, "encoding of text files that are not Unicode (default: detected)")
    dataset_module: list[str] | None = setting(None, "Python files of yours that call register_dataset")
    skip_bad_rows: bool = setting(False, "count and list rows that cannot be read, and go on")


@dataclass(kw_only=True)
class DedupSettings(Settings):
    """These move prompts between the phases, so they too must agree between the stages."""

    dedup: bool = setting(False, "remove duplicates before the split, and keep near-copies of a prompt on one side")
    dedup_layers: str | None = setting(None, f"any of {','.join(LAYERS)} (default: all but sentence)")
    dedup_preset: Literal["general", "technical", "creative", "records"] | None = setting(
        None, "how alike duplicates must be (default: general)"
    )
    dedup_encoder: str | None = setting(None, "the sentence layer's: multilingual, a Hub name or a folder")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dedup_request()

    def dedup_request(self) -> DedupRequest | None:
        return dedup_request(self.dedup, self.dedup_layers, self.dedup_preset, self.dedup_encoder)


@dataclass(kw_only=True)
class DataSettings(DedupSettings, SourceSettings, SplitSettings):
    data_output_path: str | None = setting(None, "cache folder (default: ~/.cache/d3-rlhf)")
    prompt_format: Literal["auto", "human_assistant", "chat_template"] = setting(
        "auto", "auto takes the model's chat template, else the Human:/Assistant: markers"
    )


@dataclass(kw_only=True)
class RunSettings(EngineSettings, CheckpointSettings, DataSettings):
    output_dir: str = setting(DEFAULT_OUTPUT, "where the results go")
    overwrite: bool = setting(False, "replace the run in --output_dir")
    seed: int = setting(1234, "seed of the batch order and of sampling", at_least=0, below=2**63)
    num_train_epochs: int | None = setting(
        None, "passes over the data (default: 1, or as many as --max_steps needs)", at_least=1
    )
    max_steps: int | None = setting(None, "stop after this many steps (PPO: pool fills)", at_least=1)
    gradient_accumulation_steps: int = setting(1, "batches per optimizer step", at_least=1)
    lr_scheduler_type: Literal[
        "cosine", "linear", "constant", "constant_with_warmup", "cosine_with_restarts", "polynomial"
    ] = setting("cosine", "learning-rate schedule")
    num_warmup_steps: int = setting(0, "optimizer steps of linear warm-up", at_least=0)
    adam_beta1: float = setting(0.9, "AdamW's first beta", at_least=0, below=1)
    adam_beta2: float = setting(0.95, "AdamW's second beta", at_least=0, below=1)
    max_grad_norm: float = setting(1.0, "gradient clipping; 0 turns it off", at_least=0)
    eval_interval: int | None = setting(
        None, "also evaluate every this many steps (default: never; PPO: up to ten times)", at_least=0
    )
    max_eval_rows: int | None = setting(
        None, "evaluate on a sample of at most this many held-out rows (default: 1024; PPO: 64)", at_least=1
    )
    allow_pickle: bool = setting(False, "load a model that has only pytorch_model.bin weights")
    print_loss: bool = setting(False, "print a line for every step")
    enable_tensorboard: bool = setting(False, "also write the metrics for TensorBoard")
    tensorboard_path: str | None = setting(None, "where to (default: tensorboard in --output_dir)")
    enable_wandb: bool = setting(False, "also send the metrics to Weights & Biases")
    enable_mlflow: bool = setting(False, "also send the metrics to MLflow")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensorboard_path and not self.enable_tensorboard:
            raise no_effect("tensorboard_path", "--enable_tensorboard")


@dataclass(kw_only=True)
class SequenceSettings(Settings):
    model_name_or_path: str = setting(DEFAULT_MODEL, "Hub name or folder of the model to start from")
    max_seq_len: int | None = setting(
        None, "token limit of a prompt with its answer (default: the model's context, or what memory holds)", at_least=2
    )


@dataclass(kw_only=True)
class OrderSettings(Settings):
    data_order: Literal["random", "d3", "d3_paper"] = setting(
        "random", "order of the steps' batches: d3_paper is the published method, d3 our balanced form of it"
    )
    d3_window: int | None = setting(None, "steps that are ordered together (default: 60)", at_least=2, at_most=1000)
    d3_sketch_dim: int | None = setting(
        None, "length of a gradient's sketch (default: 3500)", at_least=1, at_most=2**20
    )
    d3_estimator: Literal["hutchinson", "layer_fisher", "directional", "fisher", "first_order", "oracle"] | None = (
        setting(None, "another estimate of influence than --data_order's own")
    )
    d3_solver: Literal["rsr", "greedy_insertion", "row_sum", "balanced", "keep"] | None = setting(
        None, "another solver than --data_order's own"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("d3_window", "d3_sketch_dim", "d3_estimator", "d3_solver"):
            if self.data_order == "random" and getattr(self, name) is not None:
                raise UserError(f"--{name} has no effect on a random order. Add --data_order d3, or leave it out.")
        is_balanced = self.d3_solver == "balanced" or (self.d3_solver is None and self.data_order == "d3")
        if self.d3_sketch_dim and self.d3_estimator in ("directional", "first_order", "oracle") and not is_balanced:
            raise UserError(f"--d3_sketch_dim has no effect: {self.d3_estimator} and this solver sketch nothing.")


@dataclass(kw_only=True)
class SupervisedSettings(ModelSettings, OrderSettings, SequenceSettings, RunSettings):
    per_device_train_batch_size: int = setting(16, "rows per forward pass on each rank", at_least=1)
    per_device_eval_batch_size: int = setting(16, "the same, in evaluation", at_least=1)
    learning_rate: float = setting(5e-5, "peak learning rate", at_least=0)
    weight_decay: float = setting(0.0, "AdamW's decay, on matrices only", at_least=0)


@dataclass(kw_only=True)
class LabelSettings(Settings):
    """What only SFT has."""

    train_on: Literal["assistant", "last_answer", "all"] = setting(
        "assistant", "the tokens in the SFT loss: every assistant turn, only the last, or all"
    )
    dedup_schedule: bool = setting(
        False, "with --dedup, SFT leaves out half of the duplicates at first, and all at last"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dedup_schedule and not getattr(self, "dedup", False):
            raise no_effect("dedup_schedule", "--dedup")


@dataclass(kw_only=True)
class PromptSettings(Settings):
    max_answer_seq_len: int | None = setting(
        None, "token limit of a sampled answer (default: from the answers in the data)", at_least=1
    )
    max_prompt_seq_len: int | None = setting(
        None, "token limit of a PPO prompt (default: what the answer leaves of the context)", at_least=1
    )


@dataclass(kw_only=True)
class PPOSettings(RewardSettings, RolloutSettings, ActorCriticSettings, PromptSettings):
    advantage: Literal["gae", "grpo", "rloo"] = setting(
        "gae", "gae has a critic; grpo and rloo compare the answers to one prompt, and need none"
    )
    samples_per_prompt: int | None = setting(None, "answers to each prompt (default: 1; grpo, rloo: 4)", at_least=1)
    generation_batches: int = setting(1, "generation batches in the experience pool", at_least=1)
    ppo_epochs: int = setting(1, "passes over each pool", at_least=1)
    actor_learning_rate: float = setting(9.65e-6, "the actor's peak learning rate", at_least=0)
    critic_learning_rate: float = setting(5e-6, "the critic's peak learning rate", at_least=0)
    actor_weight_decay: float = setting(0.0, "the actor's weight decay", at_least=0)
    critic_weight_decay: float = setting(0.0, "the critic's weight decay", at_least=0)
    temperature: float = setting(1.0, "sampling temperature", above=0)
    kl_coef: float = setting(0.1, "weight of the per-token KL penalty", at_least=0)
    target_kl: float | None = setting(None, "adapt --kl_coef to reach this KL per answer", above=0)
    kl_horizon: int = setting(10000, "answers over which the adaptive weight moves by about a fifth", at_least=1)
    cliprange: float = setting(0.2, "clip of the policy ratio", above=0)
    cliprange_value: float = setting(0.2, "clip of the change in value", above=0)
    cliprange_reward: float | None = setting(None, "clip of the centred score (default: none)", above=0)
    gamma: float = setting(1.0, "discount per token", at_least=0, at_most=1)
    lam: float = setting(0.95, "GAE's lambda", at_least=0, at_most=1)
    unsupervised_dataset_name: str | None = setting(None, "plain text whose language-model loss joins the actor's")
    unsupervised_dataset_config_name: str | None = setting(None, "its configuration, for a data set of the Hub")
    unsup_coef: float = setting(27.8, "weight of that loss", at_least=0)
    enable_ema: bool = setting(False, "also save a moving average of the actor's weights, as actor_ema")
    ema_decay: float | None = setting(
        None, "the share of it that an update keeps (default: 0.992)", at_least=0, below=1
    )
    print_answers: bool = setting(False, "print the sampled answers")
    print_answers_interval: int = setting(1, "steps between those prints", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, unset, needed in (
            ("unsupervised_dataset_config_name", None, "unsupervised_dataset_name"),
            ("unsup_coef", PPOSettings.unsup_coef, "unsupervised_dataset_name"),
            ("ema_decay", None, "enable_ema"),
            ("print_answers_interval", 1, "print_answers"),
        ):
            if getattr(self, name) != unset and not getattr(self, needed):
                raise no_effect(name, f"--{needed}")
        if not self.has_critic:
            if self.samples_per_prompt == 1:
                raise UserError(f"--advantage {self.advantage} compares answers. Raise --samples_per_prompt above 1.")
            for name in _FOR_THE_CRITIC:
                if getattr(self, name) != getattr(PPOSettings, name):
                    raise UserError(f"--{name} has no effect with --advantage {self.advantage}. Leave it out.")

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def answer_limit(self) -> int:
        """Once the stage has derived it, if no flag gave it."""
        assert self.max_answer_seq_len
        return self.max_answer_seq_len

    @property
    def group_size(self) -> int:
        return self.samples_per_prompt or (1 if self.has_critic else 4)

    @property
    def scores_text(self) -> bool:
        # Without a critic, the reward model may have any vocabulary.
        return super().scores_text or not self.has_critic or bool(getattr(self, "reward_model_name_or_path", None))
