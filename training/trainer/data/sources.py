"""The sources that a command's settings name. Nothing here reads a row or needs torch."""

import os

from data_utils.common.user_code import load_module
from data_utils.examples.columns import ColumnMapping
from data_utils.phases.cache import cache_folder
from data_utils.phases.corpus import Corpus
from data_utils.phases.splits import Phase, parse_split
from data_utils.phases.target import Target
from data_utils.sources.base import SourceOptions
from training.config.commands import KTOConfig, PPOConfig
from training.config.data import DataSettings
from training.folders.saved_runs import trust_code

TEXT_FLAG = "--unsupervised_dataset_name"
_MOVED = {"wikitext": "Salesforce/wikitext"}  # DeepSpeed-Chat's usual choice has had an owner since


def corpus_of(settings: DataSettings, environment: str | None = None) -> Corpus:
    """Runs the files of --dataset_module. `environment` is for settings that cannot name one."""
    if settings.data_split:
        parse_split(settings.data_split)
    for name in settings.dataset_module or ():
        load_module(name, "--dataset_module")
        trust_code(name)
    options = SourceOptions(
        str(cache_folder(settings.data_output_path)),
        settings.data_seed,
        int(os.environ.get("LOCAL_RANK", -1)),
        ColumnMapping(settings.data_columns or (), bool(getattr(settings, "environment", environment))),
        settings.data_encoding,
    )
    return Corpus(
        settings.data_path,
        settings.sft_only_data_path,
        options,
        settings.data_weights,
        settings.skip_bad_rows,
        settings.dedup_request(),
        unpaired=isinstance(settings, KTOConfig),
    )


def target_of(settings: DataSettings, corpus: Corpus, phase: Phase) -> Target | None:
    """None without --d3_target."""
    name = getattr(settings, "d3_target", None)
    return Target(name, corpus, phase) if name else None


def text_source(config: PPOConfig) -> tuple[str, SourceOptions]:
    """The name of PPO's pre-training text, and how it is read."""
    name = str(config.unsupervised_dataset_name)
    if subset := config.unsupervised_dataset_config_name:
        name = f"{_MOVED.get(name, name)}:{subset}"
    root = cache_folder(config.data_output_path)
    return name, SourceOptions(str(root), config.data_seed, encoding=config.data_encoding)
