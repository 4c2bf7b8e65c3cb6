"""The settings that decide which rows a stage gets, and their tokens."""

from dataclasses import dataclass
from typing import Literal

from data_utils.dedup.config import LAYERS, DedupRequest, dedup_request
from training.config.fields import Settings, setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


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
        """None without --dedup."""
        return dedup_request(self.dedup, self.dedup_layers, self.dedup_preset, self.dedup_encoder)


@dataclass(kw_only=True)
class TemplateSettings(Settings):
    """How a dialogue is written for the model. A saved model carries these on."""

    prompt_format: Literal["auto", "human_assistant", "chat_template"] = setting(
        "auto", "auto takes the model's chat template, else the Human:/Assistant: markers"
    )
    chat_template: str | None = setting(None, "a Jinja file to use in place of the model's chat template")
    chat_template_kwargs: str | None = setting(
        None, """the template's variables, such as '{"enable_thinking": false}'""", is_free_text=True
    )
    system_prompt: str | None = setting(None, "the system turn of every dialogue that has none", is_free_text=True)


@dataclass(kw_only=True)
class DataSettings(TemplateSettings, DedupSettings, SourceSettings, SplitSettings):
    """All that decides the rows of a phase."""

    data_output_path: str | None = setting(None, "cache folder (default: ~/.cache/d3-rlhf)")


@dataclass(kw_only=True)
class SequenceSettings(Settings):
    """The starting model, whose tokenizer makes the tokens, and the limit of a whole sequence."""

    model_name_or_path: str = setting(DEFAULT_MODEL, "Hub name or folder of the model to start from")
    max_seq_len: int | None = setting(
        None, "token limit of a prompt with its answer (default: the model's context, or what memory holds)", at_least=2
    )


@dataclass(kw_only=True)
class LabelSettings(Settings):
    """What only SFT has."""

    train_on: Literal["assistant", "last_answer", "all"] = setting(
        "assistant", "the tokens in the SFT loss: every assistant turn, only the last, or all"
    )
    dedup_schedule: bool = setting(
        False, "with --dedup, SFT leaves out half of the duplicates at first, and all at last", needs="dedup"
    )


@dataclass(kw_only=True)
class PromptSettings(Settings):
    """PPO's length limits."""

    max_answer_seq_len: int | None = setting(
        None, "token limit of a sampled answer (default: from the answers in the data)", at_least=1
    )
    max_prompt_seq_len: int | None = setting(
        None, "token limit of a PPO prompt (default: what the answer leaves of the context)", at_least=1
    )


def is_example(data_path: list[str]) -> bool:
    """Whether --data_path is the built-in example, as it is by default."""
    return data_path == SplitSettings().data_path
