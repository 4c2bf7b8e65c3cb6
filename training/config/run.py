"""The settings that every stage has, and those that SFT, the reward stage and DPO share."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from training.config.data import DataSettings, SequenceSettings
from training.config.fields import Default, DefaultChoice, setting
from training.config.roles import EngineSettings, ModelSettings
from training.errors import UserError

DEFAULT_OUTPUT = "output"
TRACKERS = {"tensorboard": "TensorBoard", "wandb": "Weights & Biases", "mlflow": "MLflow"}  # by package
Schedule = Literal["cosine", "linear", "constant", "constant_with_warmup", "cosine_with_restarts", "polynomial"]


@dataclass(kw_only=True)
class RunSettings(EngineSettings, DataSettings):
    """What every stage has."""

    output_dir: str = setting(DEFAULT_OUTPUT, "where the results go")
    overwrite: bool = setting(False, "replace the run in --output_dir")
    save_steps: int | None = setting(
        None, "keep a checkpoint of every this many steps (default: one every 10 minutes, until the end)", at_least=1
    )
    save_total_limit: int = setting(2, "checkpoints to keep; a second one is what a damaged one falls back to", above=0)
    resume: bool = setting(False, "go on from the newest checkpoint in --output_dir, if there is one")
    seed: int = setting(1234, "seed of the batch order and of sampling", at_least=0, below=2**63)
    num_train_epochs: int | None = setting(
        None, "passes over the data (default: 1, or as many as --max_steps needs)", at_least=1
    )
    max_steps: int | None = setting(None, "stop after this many steps (PPO: pool fills)", at_least=1)
    gradient_accumulation_steps: int = setting(1, "batches per optimizer step", at_least=1)
    lr_scheduler_type: Schedule = setting("cosine", "learning-rate schedule")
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
    tensorboard_path: str | None = setting(
        None, "where to (default: tensorboard in --output_dir)", needs="enable_tensorboard"
    )
    enable_wandb: bool = setting(False, "also send the metrics to Weights & Biases")
    enable_mlflow: bool = setting(False, "also send the metrics to MLflow")

    def __post_init__(self) -> None:
        super().__post_init__()
        for package, title in TRACKERS.items():
            if getattr(self, f"enable_{package}") and find_spec(package) is None:
                raise UserError(f"--enable_{package} needs {title}: pip install {package}")


@dataclass(kw_only=True)
class SupervisedSettings(ModelSettings, SequenceSettings, RunSettings):
    """What SFT, the reward stage and DPO share."""

    per_device_train_batch_size: int = setting(16, "rows per forward pass on each rank", at_least=1)
    per_device_eval_batch_size: int = setting(16, "the same, in evaluation", at_least=1)
    learning_rate: float | None = setting(Default(5e-5), "peak learning rate", at_least=0)
    weight_decay: float = setting(0.0, "AdamW's decay, on matrices only", at_least=0)
    data_order: Literal["random", "d3", "d3_paper"] = setting(
        DefaultChoice("random"),
        "d3 moves the rows that conflict with the rest, or with --d3_target, to the last steps; "
        "d3_paper is the published method, which orders whole batches",
    )
    d3_target: str | None = setting(
        None, "a file with a few rows of what you care about, which steer --data_order d3 and are never trained on"
    )
    d3_window: int | None = setting(
        None, "steps that are compared (default: those of 512 rows, or 60 for whole batches)", at_least=2, at_most=1000
    )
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
        given = [name for name in ("d3_window", "d3_sketch_dim", "d3_estimator", "d3_solver") if getattr(self, name)]
        if isinstance(self.data_order, DefaultChoice) and (given or self.d3_target):
            self.data_order = "d3"
        if self.d3_target:
            others = [f"--{name}" for name in ("d3_estimator", "d3_solver") if getattr(self, name)]
            for other in others if self.data_order == "d3" else [f"--data_order {self.data_order}"]:
                raise UserError(f"--d3_target has no effect with {other}, which moves no rows. Leave one of them out.")
        if given and self.data_order == "random":
            raise UserError(f"--{given[0]} has no effect on a random order. Give --data_order d3, or leave it out.")
        is_balanced = self.d3_solver == "balanced" or (self.d3_solver is None and self.data_order == "d3")
        if self.d3_sketch_dim and self.d3_estimator in ("directional", "first_order", "oracle") and not is_balanced:
            raise UserError(f"--d3_sketch_dim has no effect: {self.d3_estimator} and this solver sketch nothing.")
