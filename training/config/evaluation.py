"""The settings of the commands that look at a result: eval, score, chat and report."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from training.config.data import DataSettings, DedupSettings, SplitSettings, TemplateSettings
from training.config.environments import EnvironmentSettings
from training.config.fields import Settings, also_spelled, setting
from training.config.ppo import IN_TRL
from training.config.rewards import RewardModelSettings
from training.config.run import DEFAULT_OUTPUT, RunSettings
from training.errors import UserError

DEFAULT_ACTOR = f"{DEFAULT_OUTPUT}/ppo/actor"
DEFAULT_REWARD_MODEL = f"{DEFAULT_OUTPUT}/reward"
DEFAULT_EVAL_PROMPTS = 256


def _as_in_training(name: str) -> Any:
    declared = next(each for each in fields(RunSettings) if each.name == name)
    return field(default=declared.default, metadata=declared.metadata)


def _refuse_when_greedy(settings: "EvalConfig | ChatConfig", **unset: object) -> None:
    for name, value in unset.items():
        if settings.temperature == 0 and getattr(settings, name) != value:
            raise UserError(f"--{name} has no effect at --temperature 0, which samples nothing. Leave one out.")


@dataclass(kw_only=True)
class InferenceSettings(Settings):
    """How a model is loaded outside training."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = _as_in_training("dtype")
    allow_pickle: bool = _as_in_training("allow_pickle")
    load_in_4bit: bool = setting(False, "hold the models' blocks in 4 bits, as QLoRA does")


@dataclass(kw_only=True)
class JudgingSettings(InferenceSettings, RewardModelSettings):
    """Rows from sources, a reward for their answers, and a file for the result."""

    data_columns: list[str] | None = _as_in_training("data_columns")
    data_encoding: str | None = _as_in_training("data_encoding")
    dataset_module: list[str] | None = _as_in_training("dataset_module")
    skip_bad_rows: bool = _as_in_training("skip_bad_rows")
    data_output_path: str | None = _as_in_training("data_output_path")
    per_device_eval_batch_size: int = setting(16, "answers in one pass of a model", at_least=1)
    overwrite: bool = setting(False, "replace the file that --output names", needs="output")
    output: str | None = setting(None, "a JSON file for the figures and every answer")

    def data_settings(self) -> DataSettings:
        """Those of these settings that say how sources are read, as a stage has them."""
        names = (declared.name for declared in fields(DataSettings))
        return DataSettings(**{name: getattr(self, name) for name in names if hasattr(self, name)})


@also_spelled(IN_TRL)
@dataclass(kw_only=True)
class EvalConfig(EnvironmentSettings, TemplateSettings, JudgingSettings, DedupSettings, SplitSettings):
    """Judge a model's answers under a reward, alone or against another model's."""

    model_name_or_path: str = setting(DEFAULT_ACTOR, "the model to judge")
    baseline_model_name_or_path: str | None = setting(None, "the model to beat (default: the one its run started from)")
    alone: bool = setting(False, "judge the model without a baseline, as one that no run here has made is")
    judge: str | None = setting(
        None, "a reward model, sequence classifier or chat model that the run never saw, to say which answer wins"
    )
    judge_label: str | None = setting(
        None, "of a judge with several labels, the good one: its name or number", needs="judge"
    )
    best_of: int = setting(1, "the model's answer is the best of so many under the run's reward", at_least=1)
    samples_per_prompt: int = setting(1, "answers to each prompt, and the largest k of pass@k", at_least=1)
    pass_threshold: float | None = setting(
        None, "the least reward of an answer that passes (default: its first function gives it 1)"
    )
    all_rows: bool = setting(False, "take every row of --data_path, and not only the held-out share")
    max_eval_rows: int | None = setting(
        None, f"judge on a sample of this many (default: {DEFAULT_EVAL_PROMPTS}; with --all_rows, all)", at_least=1
    )
    max_prompt_seq_len: int | None = setting(
        None, "token limit of a prompt (default: a PPO run's own, else what the answer leaves)", at_least=1
    )
    max_answer_seq_len: int | None = setting(
        None, "that of an answer (default: a PPO run's own, else from the answers in the data)", at_least=1
    )
    temperature: float = setting(1.0, "of sampling, where 0 is greedy; a PPO run's own goes first", at_least=0)
    top_p: float = setting(1.0, "of sampling; a PPO run's own goes first", above=0, at_most=1)
    seed: int = setting(1234, "seed of sampling", at_least=0, below=2**63)
    show_rows: int = setting(4, "prompts whose answers are shown side by side", at_least=0)

    def __post_init__(self) -> None:
        if type(self.judge_label) is int:
            self.judge_label = str(self.judge_label)
        super().__post_init__()
        if self.best_of > 1 and self.environment:
            raise UserError("--best_of picks among single answers, and not among episodes with tools. Leave it out.")
        if self.alone and self.baseline_model_name_or_path:
            raise UserError("--baseline_model_name_or_path has no effect with --alone. Leave one out.")
        _refuse_when_greedy(self, top_p=1, samples_per_prompt=1, best_of=1)


@dataclass(kw_only=True)
class ScoreConfig(JudgingSettings):
    """Score the answers in a file with a reward, or audit that reward."""

    data_path: list[str] | None = setting(None, "the same as INPUT: files, folders, globs, registered or Hub names")
    output: str | None = setting(None, "a JSON Lines file for the scored rows (default: standard output)")
    score_column: str = setting("reward", "name of the added column; a pair gets chosen_NAME and rejected_NAME")
    tokenizer_name_or_path: str | None = setting(
        None, "the model whose tokens make an answer's length and completion_ids (default: the reward model)"
    )
    audit: bool = setting(False, "audit the reward on the pairs; the rows are then written only to --output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data_path:
            raise UserError("Name the file to score: d3rlhf score INPUT [flags].")
        if self.missing_eos_penalty:
            raise UserError("--missing_eos_penalty has no effect on a file, whose answers are whole. Leave it out.")
        if self.score_column != "reward" and self.audit and not self.output:
            raise UserError("--score_column has no effect on --audit without --output. Add that, or leave it out.")


@dataclass(kw_only=True)
class ChatConfig(TemplateSettings, InferenceSettings):
    """Talk to a model, in the format that it was trained in."""

    model_name_or_path: str = setting(DEFAULT_ACTOR, "the model to talk to")
    system: str | None = setting(None, "a system turn, which always stays in the context")
    max_seq_len: int | None = setting(None, "tokens of context (default: the model's positions)", at_least=2)
    max_answer_seq_len: int | None = setting(
        None, "token limit of an answer (default: from the answers that the model was taught)", at_least=1
    )
    temperature: float = setting(1.0, "of sampling, where 0 is greedy", at_least=0)
    top_p: float = setting(1.0, "sample from the likeliest tokens that hold this much probability", above=0, at_most=1)
    seed: int | None = setting(None, "seed of sampling (default: a new one each time)", at_least=0, below=2**63)

    def __post_init__(self) -> None:
        super().__post_init__()
        _refuse_when_greedy(self, top_p=1, seed=None)


@dataclass(kw_only=True)
class ReportConfig(Settings):
    """Write one HTML page about a run, finished or not."""

    run: str = setting(MISSING, "the --output_dir of a stage or of train")
    output: str | None = setting(None, "the file to write (default: report.html in RUN)")
