"""The export from start to end. Whatever can be refused is refused before the weights are loaded."""

import logging
from pathlib import Path

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig

from training.config.export import ExportConfig
from training.engine.precision import DTYPE_NAMES, DTYPES
from training.errors import UserError
from training.export.card import Card
from training.export.destination import CARD, RECORD, FileDestination, FolderDestination
from training.export.lineage import Tracer, trained_precision
from training.export.merged import load_language_model, save_reward_model
from training.folders.files import files_below, write_record
from training.folders.saved_runs import with_bases
from training.models.loading import ModelSource
from training.models.saving import save_model, stop_ids
from training.models.seen_prompts import SeenPrompts

logger = logging.getLogger(__name__)


def run_export(config: ExportConfig) -> Path:
    """Returns the folder or the file that it wrote."""
    source = ModelSource(config.model_name_or_path, "MODEL", config.allow_pickle)
    precision = _precision(source) if config.dtype == "auto" else config.dtype
    export = _export_gguf if config.format == "gguf" else _export_merged
    return export(source, precision, config)


def _precision(source: ModelSource) -> str:
    """Nothing is rounded unasked."""
    if source.adapter and (trained := trained_precision(source.name)) in DTYPES:
        return DTYPE_NAMES[source.saved_dtype(DTYPES[str(trained)])]
    stored = source.config.dtype or source.config.get_text_config().dtype
    return DTYPE_NAMES.get(stored, "fp32")


def _export_merged(source: ModelSource, precision: str, config: ExportConfig) -> Path:
    destination = FolderDestination(str(config.output), config.overwrite)
    tracer = Tracer()
    card = Card(destination.path.name, tracer.trace(source.name), precision, stop_tokens=[])
    destination.check([*with_bases(source.name), *tracer.visited])
    seen_prompts = SeenPrompts.of(source.name)
    logger.info("Exporting %s in %s", source.name, precision)
    with destination.writing() as folder:
        if source.score_count:
            save_reward_model(source, DTYPES[precision], folder)
            card.score_offset = source.score_offset
            card.logit_scale = source.logit_scale
            card.has_auto_class = type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        else:
            chat_format = source.chat_format()
            model = load_language_model(source, DTYPES[precision])
            card.stop_tokens = _names(source, stop_ids(model, chat_format))
            save_model(model, chat_format, folder)
        if seen_prompts:
            seen_prompts.write(folder)  # so that later stages and `eval` still hold the right rows out
        (folder / CARD).write_text(card.markdown(), encoding="utf-8")
        write_record(folder / RECORD, {"files": [*files_below(folder), RECORD], "lineage": card.lineage.stored()})
    return destination.path


def _export_gguf(source: ModelSource, precision: str, config: ExportConfig) -> Path:
    from training.export.llama_cpp.conversion import choose_conversion  # needs the extra

    if source.score_count:
        raise UserError(f"{source.name} is a reward model, which llama.cpp cannot run. Use --format merged.")
    destination = FileDestination(str(config.output), config.overwrite)
    destination.check()
    chat_format = source.chat_format()
    conversion = choose_conversion(source, chat_format)
    lineage = Tracer().trace(source.name)
    logger.info("Exporting %s in %s", source.name, precision)
    with destination.writing() as folder:
        model = load_language_model(source, DTYPES[precision])
        stop_tokens = _names(source, stop_ids(model, chat_format))
        card = Card(destination.path.stem, lineage, precision, stop_tokens, gguf_file=destination.path.name)
        conversion.write(model, card, folder / destination.path.name)
        (folder / destination.card.name).write_text(card.markdown(), encoding="utf-8")
    return destination.path


def _names(source: ModelSource, ids: list[int]) -> list[str]:
    """A config may name a stop token that its vocabulary lacks."""
    return [token for token in source.tokenizer.convert_ids_to_tokens([each for each in ids if each >= 0]) if token]
