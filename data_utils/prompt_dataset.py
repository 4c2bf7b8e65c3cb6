"""`create_prompt_dataset`, in DeepSpeed-Chat's form and in the tutorials' short one."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from data_utils.dedup.config import dedup_request
from data_utils.errors import DataError
from data_utils.examples.columns import ColumnMapping
from data_utils.phases import cache
from data_utils.phases.building import PhaseRequest, open_phase
from data_utils.phases.corpus import Corpus
from data_utils.phases.phase_dataset import PhaseDataset
from data_utils.phases.splits import Phase, SplitPlan
from data_utils.sources.base import SourceOptions
from data_utils.sources.lookup import Given
from data_utils.sources.registry import PromptRawDataset
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.templates import TemplateOptions

Create = Callable[..., tuple[PhaseDataset, PhaseDataset]]


def _with_short_form(create: Create) -> Create:
    """Lets the function also be called as `(raw_dataset, phase, tokenizer, max_seq_len)`, and keeps its signature."""

    def short_form(raw_dataset: Given, phase: int | str, tokenizer: Any, max_seq_len: int = 512, **options: Any) -> Any:
        chosen = _phase(phase)
        defaults = {
            "local_rank": -1,
            "data_split": chosen.sole_split,
            "output_path": getattr(raw_dataset, "output_path", None),
            "seed": getattr(raw_dataset, "seed", 0),
        }
        given = {"data_path": raw_dataset, "train_phase": chosen, "tokenizer": tokenizer, "max_seq_len": max_seq_len}
        return create(**defaults | given | options)

    @functools.wraps(create)
    def either_form(*arguments: Any, **options: Any) -> Any:
        starts_with_data = bool(arguments) and isinstance(arguments[0], PromptRawDataset | str | os.PathLike)
        return (short_form if starts_with_data or "raw_dataset" in options else create)(*arguments, **options)

    return either_form


@_with_short_form
def create_prompt_dataset(
    local_rank: int,
    data_path: Given | Sequence[Given],
    data_split: str,
    output_path: str | os.PathLike[str] | None,
    train_phase: int,
    seed: int,
    tokenizer: Any,
    max_seq_len: int,
    end_of_conversation_token: str | None = None,
    sft_only_data_path: Given | Sequence[Given] | None = (),
    reload: bool = False,
    *,
    eval_fraction: float = 0.1,
    prompt_format: str = "auto",
    chat_template: str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    system_prompt: str | None = None,
    train_on: str = "assistant",
    data_columns: Mapping[str, str] | Sequence[str] | None = None,
    data_weights: Sequence[float] | None = None,
    data_encoding: str | None = None,
    skip_bad_rows: bool = False,
    dedup: bool = False,
    dedup_layers: str | None = None,
    dedup_preset: str | None = None,
    dedup_encoder: str | None = None,
) -> tuple[PhaseDataset, PhaseDataset]:
    """The train and eval sets of phase 1 (SFT), 2 (reward) or 3 (PPO), from the cache or built into it.

    The phases are disjoint by prompt when they are given the same sources, `data_split` and `seed`.
    `create_prompt_dataset(raw_dataset, phase, tokenizer=...)` gives that phase all the rows.
    """
    request = PhaseRequest(_phase(train_phase), SplitPlan(data_split), eval_fraction, max_seq_len, train_on)
    columns = ColumnMapping(data_columns or ())
    options = SourceOptions(str(cache.cache_folder(output_path)), seed, local_rank, columns, data_encoding)
    duplicates = dedup_request(dedup, dedup_layers, dedup_preset, dedup_encoder)
    corpus = Corpus(data_path, sft_only_data_path, options, data_weights, skip_bad_rows, duplicates, reload)
    template = TemplateOptions(prompt_format, chat_template, chat_template_kwargs, system_prompt)
    train, held_out = open_phase(corpus, request, ChatFormat(tokenizer, template, end_of_conversation_token))
    return train.unbranched(), held_out.unbranched()


def _phase(given: int | str) -> Phase:
    for phase in Phase:
        if given in (phase.value, phase.label):
            return phase
    raise DataError(f'The phase is 1, 2 or 3 (or "sft", "reward" or "ppo"), not {given!r}.')
