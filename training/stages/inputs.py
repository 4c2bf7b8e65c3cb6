"""Checks the paths and columns that a command names, before torch and Transformers take their seconds to import.

The rules are not here. Each check calls what would refuse the same input later, and passes over what only a download,
a user's loader or a model's own files can tell.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from data_utils.errors import naming_the_flag
from data_utils.phases.cache import check_root
from data_utils.phases.corpus import Corpus, EmptyPhaseError
from data_utils.phases.first_rows import check_encoder, check_first_rows
from data_utils.phases.splits import Phase
from data_utils.phases.target import TARGET_FLAG
from data_utils.readers.records import BadRow, BeyondHeadError
from data_utils.sources.documents import Documents
from data_utils.sources.local import ROWS_OF_A_HEAD, FileSource
from data_utils.sources.lookup import find_source, names_a_class
from data_utils.tokenization.template_file import read_template
from training.config.commands import PPOConfig, PrepareConfig, SFTConfig, TrainConfig, stage_configs
from training.config.deepspeed_files import read_own_file, read_shipped_or_edited
from training.config.evaluation import ChatConfig, EvalConfig, ScoreConfig
from training.config.export import ExportConfig
from training.config.fields import Settings
from training.config.run import RunSettings
from training.engine.environment import rank_environment
from training.errors import UserError
from training.evaluation.output_file import check_output
from training.evaluation.rows import Row, all_rows, check_prompts, files_of, refuse_taken, score_names, without_answers
from training.export.destination import FileDestination, FolderDestination
from training.folders.conflicts import input_paths
from training.folders.model_names import locate_model
from training.folders.run_folder import RunFolder
from training.folders.saved_runs import with_bases
from training.launcher import place
from training.rewards.mixture import RewardMixture
from training.trainer.data.sources import TEXT_FLAG, corpus_of, target_of, text_source


@rank_environment()  # users' files are run here, and find the variables that they would find in the stage
def check_run(config: RunSettings) -> None:
    """Of a stage, or of `train`."""
    if place().size > place().local_size:
        return  # a node that left before the ranks have met would keep the others waiting
    stages = list(stage_configs(config)) if isinstance(config, TrainConfig) else [config]
    phases = list(Phase) if isinstance(config, TrainConfig) else [_phase_of(config)]
    corpus = corpus_of(config)
    _find_sources(corpus, phases[0])
    folder = RunFolder(config)
    for stage in stages:
        if stage is not config:
            RunFolder(stage, input_paths(config))
        _check_deepspeed_files(stage)
    earlier = folder.settings() if config.resume else None
    # A run that goes on has read its rows before, and finds them in its cache.
    if earlier is None or earlier.get("data_columns") != config.data_columns:
        _check_rows(corpus, phases)
    _check_target(config, corpus, phases[0])
    if isinstance(ppo := stages[-1], PPOConfig):
        if ppo.unsupervised_dataset_name and earlier is None:
            _check_text(ppo)
        mixture = RewardMixture(ppo, has_model=False)
        if earlier is None:
            _check_reward_columns(mixture, corpus)
    _check_model_files(config)


def check_prepare(config: PrepareConfig) -> None:
    """Data that serves only some phases is no mistake here."""
    corpus = corpus_of(config)
    _find_sources(corpus, Phase.SFT)
    _check_model_files(config)
    check_root(Path(corpus.options.output_path))
    unserved = check_first_rows(corpus, [Phase.SFT, Phase.PPO])
    if unserved == [Phase.SFT, Phase.PPO]:
        raise EmptyPhaseError(Phase.SFT, str(corpus.why_unusable(Phase.SFT)))
    check_encoder(corpus, Phase.SFT)


def check_eval(config: EvalConfig) -> None:
    _check_model_files(config)
    if config.judge:
        locate_model(config.judge, "--judge")
    mixture = RewardMixture(config, has_model=False)  # before the data, as its file may register that
    corpus = corpus_of(config.data_settings(), config.environment)
    if _find_sources(corpus, Phase.PPO):
        check_output(config, files_of(corpus))
    if config.all_rows:
        _first_rows(corpus)
    elif check_first_rows(corpus, [Phase.PPO]):
        check_prompts(corpus)
    _check_reward_columns(mixture, corpus)
    check_encoder(corpus, Phase.PPO)


def check_score(config: ScoreConfig) -> None:
    corpus = corpus_of(config.data_settings())
    are_local = _find_sources(corpus, Phase.PPO)
    _check_model_files(config)
    if are_local:
        check_output(config, files_of(corpus))
        rows = _first_rows(corpus)
        if not any(map(Row.answers, rows)) and not any(map(Row.answers, all_rows(corpus))):
            raise without_answers(bool(rows))
        for row in rows if config.output or not config.audit else ():
            if not isinstance(row.raw, BadRow):
                refuse_taken(score_names(config.score_column, len(row.answers())), row.raw)
    _check_reward_columns(RewardMixture(config, has_model=False), corpus)


def check_chat(config: ChatConfig) -> None:
    _check_model_files(config)


def check_export(config: ExportConfig) -> None:
    locate_model(config.model_name_or_path, "MODEL")
    if config.format == "gguf":
        FileDestination(str(config.output), config.overwrite).check()
    else:
        FolderDestination(str(config.output), config.overwrite).check(with_bases(config.model_name_or_path))


def _phase_of(config: RunSettings) -> Phase:
    if isinstance(config, PPOConfig):
        return Phase.PPO
    return Phase.SFT if isinstance(config, SFTConfig) else Phase.REWARD


def _find_sources(corpus: Corpus, phase: Phase) -> bool:
    """Refuses a name that stands for nothing. Returns whether all are files."""
    are_local = [member.is_local for member in corpus.members(phase)]
    return all(are_local)


def _check_model_files(settings: Settings) -> None:
    values = vars(settings)
    for name, value in values.items():
        if value and name.endswith("name_or_path"):
            locate_model(value, f"--{name}")
    if template := values.get("chat_template"):
        path = Path(os.path.expanduser(template))
        if path.is_file() or path.is_dir() or not path.exists():  # a pipe can be read only once
            read_template(template)


def _check_deepspeed_files(stage: RunSettings) -> None:
    for name in _deepspeed_files(stage) if stage.ds_config_dir else ():
        read_shipped_or_edited(name, stage.ds_config_dir)


def _deepspeed_files(stage: RunSettings) -> Iterator[str]:
    """Those that a stage reads from --ds_config_dir."""
    own = read_own_file(stage.deepspeed_config)[1] if stage.deepspeed_config else None
    if own is None:
        yield from (f"zero{value}.json" for name, value in vars(stage).items() if name.endswith("zero_stage"))
    if getattr(stage, "enable_hybrid_engine", False) and "hybrid_engine" not in (own or {}):
        yield "hybrid_engine.json"


def _check_rows(corpus: Corpus, phases: list[Phase]) -> None:
    check_root(Path(corpus.options.output_path))
    for phase in check_first_rows(corpus, phases):
        raise EmptyPhaseError(phase, str(corpus.why_unusable(phase)))
    check_encoder(corpus, phases[0])


def _check_target(config: RunSettings, corpus: Corpus, phase: Phase) -> None:
    if target := target_of(config, corpus, phase):
        with naming_the_flag(TARGET_FLAG):
            is_local = target.member.is_local
        if is_local:
            target.check()


def _check_reward_columns(mixture: RewardMixture, corpus: Corpus) -> None:
    if mixture.functions and _find_sources(corpus, Phase.PPO):
        with suppress(BeyondHeadError, UserError):
            return mixture.check_columns(corpus.heads().columns)
        mixture.check_columns(corpus.columns)


def _check_text(config: PPOConfig) -> None:
    name, options = text_source(config)
    with naming_the_flag(TEXT_FLAG), suppress(BeyondHeadError):
        source = None if names_a_class(name) else find_source(name, replace(options, head_only=True))
        if isinstance(source, FileSource):
            next(iter(Documents(source, config.skip_bad_rows)), None)


def _first_rows(corpus: Corpus) -> list[Row]:
    """In the order in which `score` reads them. None are read unless all are in files."""
    if not _find_sources(corpus, Phase.PPO):
        return []
    with suppress(BeyondHeadError):
        return list(islice(all_rows(corpus.heads()), ROWS_OF_A_HEAD))
    return list(islice(all_rows(corpus), ROWS_OF_A_HEAD))
