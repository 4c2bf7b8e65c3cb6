"""The two ways to a GGUF file: through the `gguf` package, or, for other models, through llama.cpp's converter."""

import copy
import json
import logging
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gguf import GGML_QUANT_VERSION, MODEL_ARCH_NAMES, GGUFWriter

from data_utils.errors import safe_line
from data_utils.tokenization.chat_format import ChatFormat
from training.errors import UserError
from training.export.card import Card
from training.export.destination import CARD
from training.export.llama_cpp.dialogue import add_dialogue, adds_bos, served_templates, stops_to_declare
from training.export.llama_cpp.errors import InexpressibleError, UnknownError
from training.export.llama_cpp.families import FAMILIES, add_settings
from training.export.llama_cpp.tensors import Weights
from training.export.llama_cpp.vocabulary import add_vocabulary
from training.folders.files import json_object
from training.models.loading import ModelSource
from training.models.saving import save_model, stop_ids
from training.models.wrappers import LanguageModel

logger = logging.getLogger(__name__)

_CONVERTERS = ("convert_hf_to_gguf.py", "llama-convert-hf-to-gguf")
_OUTPUT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


class ThroughPackage:
    """All but the weights is settled on construction, so that a refusal comes before they are loaded."""

    def __init__(self, source: ModelSource, chat_format: ChatFormat) -> None:
        config = source.config.get_text_config()
        if config.model_type not in FAMILIES:
            raise UnknownError(f"it is a {config.model_type} model")
        self._name = source.name
        self._chat_format = chat_format
        self._family = FAMILIES[config.model_type]
        self._writer = GGUFWriter(None, MODEL_ARCH_NAMES[self._family.architecture])
        self._rope_factors = add_settings(self._writer, self._family, config)
        add_vocabulary(self._writer, chat_format, config.vocab_size)

    def write(self, model: LanguageModel, card: Card, path: Path) -> None:
        weights = Weights(model.transformer, self._family, self._rope_factors)
        with _refusing(self._name), closing(self._writer) as writer:
            add_dialogue(writer, self._chat_format, stop_ids(model, self._chat_format))
            _add_card(writer, card)
            weights.declare(writer)
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            weights.write(writer)


class ThroughConverter:
    """It reads a merged model, which is written beside the file for that time."""

    def __init__(self, source: ModelSource, chat_format: ChatFormat, program: str) -> None:
        self._name = source.name
        self._chat_format = chat_format
        self._command = [sys.executable, program] if program.endswith(".py") else [program]

    def write(self, model: LanguageModel, card: Card, path: Path) -> None:
        with _refusing(self._name):
            stops_to_declare(self._chat_format, stop_ids(model, self._chat_format), room=1)
        merged = path.with_name("merged")
        save_model(model, self._chat_format, merged)
        self._save_tokenizer_as_served(merged)
        (merged / CARD).write_text(card.markdown(), encoding="utf-8")  # the converter reads its front matter
        # The converter takes braces in a file's name for a pattern.
        converted = path.with_name("converted")
        options = ["--outfile", str(converted), "--outtype", _OUTPUT_TYPES[card.precision]]
        command = [*self._command, str(merged), *options, f"--model-name={card.name}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        logger.debug("%s", done.stderr)
        if done.returncode or not converted.is_file():
            reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise UserError(f"llama.cpp's converter failed on {self._name} ({reason}). --format merged needs none.")
        converted.replace(path)

    def _save_tokenizer_as_served(self, folder: Path) -> None:
        """The converter takes the one stop token from the tokenizer's EOS, and not from the generation config."""
        tokenizer = copy.deepcopy(self._chat_format.tokenizer)
        named = served_templates(self._chat_format)
        tokenizer.chat_template = named if len(named) > 1 else named["default"]
        tokenizer.eos_token = self._chat_format.stop_token
        tokenizer.save_pretrained(folder)
        settings = folder / "tokenizer_config.json"
        opening = {"add_bos_token": adds_bos(self._chat_format), "add_eos_token": False}
        settings.write_text(json.dumps(json_object(settings) | opening))


def choose_conversion(source: ModelSource, chat_format: ChatFormat) -> ThroughPackage | ThroughConverter:
    """Raises UserError if neither can give a file that llama.cpp runs as Transformers does."""
    try:
        with _refusing(source.name):
            return ThroughPackage(source, chat_format)
    except UnknownError as error:
        if program := next(filter(None, map(shutil.which, _CONVERTERS)), None):
            logger.info("Using %s, as %s.", program, error)
            return ThroughConverter(source, chat_format, program)
        raise UserError(
            f"{source.name} needs llama.cpp's own converter, as {error}. Put its {_CONVERTERS[0]} on PATH, or "
            f"export with --format merged --output DIR, and run: python {_CONVERTERS[0]} DIR --outfile FILE.gguf"
        ) from None


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except InexpressibleError as error:
        raise UserError(f"llama.cpp would not run {name} as it was trained: {error}. Use --format merged.") from None


def _add_card(writer: GGUFWriter, card: Card) -> None:
    # llama.cpp changes the tokenizer of any model with one of these in its name.
    writer.add_name(re.sub(r"(?i)(phi)-?(3)|(modern)-(bert)", r"\1\3 \2\4", safe_line(card.name)))
    writer.add_description(card.body())
    writer.add_tags(card.tags)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, card.lineage.base)
    if card.lineage.base_is_on_hub:
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{card.lineage.base}")
    sources = dict.fromkeys(name for stage in card.lineage.stages for name in stage.data)
    writer.add_dataset_count(len(sources))
    for index, name in enumerate(sources):
        writer.add_dataset_name(index, name)
