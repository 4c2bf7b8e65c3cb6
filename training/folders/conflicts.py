"""Finds, before any training, what a run would have to replace and may not."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from data_utils.errors import DataError, printable
from data_utils.readers.files import find_files
from data_utils.sources.lookup import LOCAL_JSON, LOCAL_JSON_FILES
from training.config.commands import TrainConfig
from training.config.files import MODEL_SETTINGS
from training.config.rewards import function_files
from training.config.run import RunSettings
from training.errors import UserError
from training.folders import layout
from training.folders.files import in_the_way
from training.folders.ownership import holds_work, model_folders
from training.folders.saved_runs import with_bases
from training.folders.swap import is_under_way

# What Transformers and PEFT read from a model's folder. One that is not the run's would mix into its model.
_MODEL_PATTERNS = (
    "config.json", "generation_config.json",
    layout.ADAPTER_CONFIG, "adapter_model.safetensors", layout.ADAPTER_SETTINGS,
    "model.safetensors", "model.safetensors.index.json", "model-[0-9]*-of-*[0-9].safetensors",
    "tokenizer.json", "tokenizer_config.json", *layout.VOCABULARIES,
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    layout.SEEN_PROMPTS, layout.KEPT_ANSWERS,
)  # fmt: skip
_DATA = ("data_path", "sft_only_data_path", "unsupervised_dataset_name", "d3_target")


def input_paths(config: RunSettings) -> list[str]:
    """The models, data, code and settings that a run reads. Some may be names, and not paths."""
    names = [name for model in _given(config, *MODEL_SETTINGS) for name in with_bases(model)]
    names += _given(config, "dedup_encoder", "dataset_module", "deepspeed_config")
    names += map(str, function_files(_given(config, "reward_function", "environment")))
    return names + list(map(str, data_files(config)))


def data_files(config: RunSettings) -> list[Path]:
    """The local files behind a run's sources."""
    sources = _given(config, *_DATA)
    files = list(map(Path, LOCAL_JSON_FILES.values())) if LOCAL_JSON in sources else []
    for source in sources:
        with suppress(DataError):  # a data set's name
            files += [found.path for found in find_files(source)[0]]
    return files


def _given(config: RunSettings, *flags: str) -> list[str]:
    values = [getattr(config, flag, None) for flag in flags]
    return [name for value in values if value for name in (value if isinstance(value, list) else [value])]


def refuse_earlier_run(home: Path, own: set[str], resumes: bool) -> None:
    """Without --overwrite, refuses a folder whose `own` files hold another run's work."""
    choice = "--resume goes on with it, and --overwrite starts again."
    advice = "Choose another --output_dir, or pass --overwrite to replace it."
    if (home / layout.PREVIOUS_RUN).exists() and not resumes:
        raise UserError(f"{previous_run_notice(home)} With --resume or --overwrite a run goes ahead, and leaves it.")
    if is_under_way(home):
        old = "a finished run" if layout.SUMMARY in own else "a run"
        raise UserError(f"{home} holds {old}, and in {home / layout.NEW_RUN} an unfinished replacement. {choice}")
    if layout.SUMMARY in own:
        raise UserError(f"{home} holds a finished run. {advice}")
    if any(name.startswith(f"{layout.CHECKPOINTS}/") for name in own):
        if not resumes:
            raise UserError(f"{home} holds the checkpoints of an unfinished run. {choice}")
    elif holds_work(home):
        model_file = min(own.difference(layout.RUN_FILES, layout.TRACKER_IDS.values()))
        raise UserError(f"{home} holds a model's files, such as {model_file}. {advice}")


def previous_run_notice(home: Path) -> str:
    """About the folder in which the first release set a run aside."""
    return (
        f"{home / layout.PREVIOUS_RUN} holds an earlier run, which an --overwrite set aside and never "
        "replaced. Move it elsewhere to use it, or remove it."
    )


def refuse_other_command(folder: Path, identity: Mapping[str, object] | None, config: RunSettings) -> None:
    """`train` cannot resume a single stage, whose `identity` has settings, nor the other way round."""
    is_pipeline = isinstance(config, TrainConfig)
    if identity and ("settings" in identity) == is_pipeline:
        raise UserError(
            f"{folder} holds the run of {'a single stage' if is_pipeline else '`train`'}, which this command "
            "cannot resume. Choose another --output_dir, or start again with --overwrite in place of --resume."
        )


def refuse_inputs(folder: Path, own: Collection[str], config: RunSettings, inputs: Sequence[str]) -> None:
    """`own` are the files that the run would replace. A folder among `inputs` stands for the model in it."""
    replaced = {(folder / name).parent.resolve() / Path(name).name for name in own}
    written = {(folder / place).resolve() for place in _model_places(config)}
    for source in inputs:
        path = Path(os.path.expanduser(source))
        files = [each for pattern in _MODEL_PATTERNS for each in path.glob(pattern)] if path.is_dir() else [path]
        places = {place for file in files for place in (file.resolve(), file.parent.resolve() / file.name)}
        if path.resolve() in written or places & replaced:
            raise UserError(
                f"The run would replace {printable(source)}, which it starts from. Choose another --output_dir."
            )


def refuse_foreign(folder: Path, own: Collection[str], config: RunSettings) -> None:
    """Refuse a file that is not the earlier run's, if the new run needs its name or would be mixed with it."""
    places = _model_places(config)
    names = [*layout.RUN_FILES, *layout.tracker_files(vars(config))]
    names.remove(layout.COMPARISONS)  # only `eval` writes it, and yields to another's
    if layout.BEST in places:
        names.append(f"{layout.BEST}/{layout.BEST_RECORD}")
    taken = [name for name in names if os.path.lexists(folder / name)]
    for place in places:
        path = folder / place
        if place and (path.is_symlink() or path.is_file()):
            taken.append(place)
        taken += [str(found.relative_to(folder)) for pattern in _MODEL_PATTERNS for found in path.glob(pattern)]
    if places and (folder / layout.CHECKPOINTS).is_file():
        taken.append(layout.CHECKPOINTS)
    for name in taken:
        if name not in own:
            raise in_the_way(folder / name, "Move it away, or choose another --output_dir.")


def _model_places(config: RunSettings) -> list[str]:
    if isinstance(config, TrainConfig):  # the stages of `train` have folders of their own
        return []
    places = model_folders(vars(config))
    return places + [str(Path(place, layout.ADAPTER)) for place in places if config.only_optimize_lora]
