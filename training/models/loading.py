"""Opens a model by name or folder, as a language model or with a score head."""

import copy
import math
import re
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from data_utils.examples.conversation import Tools
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.templates import TemplateOptions
from training.config.data import TemplateSettings
from training.config.evaluation import InferenceSettings
from training.config.run import RunSettings
from training.errors import UserError
from training.models.blocks import is_multimodal, tower_parameters
from training.models.extras import processor_template
from training.models.families import build, classifier_class, language_class
from training.models.model_files import ModelFiles, Start
from training.models.passes import tokens_per_pass
from training.models.saving import CONFIG_KEY, checked_settings
from training.models.self_check import choose_path
from training.models.shards import whole_shape
from training.models.stored_weights import forget_stored_weights
from training.models.weight_files import chat_key_mapping, is_chat_reward_model, weight_rms
from training.models.wrappers import LanguageModel, ScalarModel, WrappedModel

_DROPOUT = re.compile("dropout|pdrop")
_CONTEXT_WITHOUT_POSITIONS = 2048


class ModelSource:
    """A model's config and tokenizer, which are quick to read. Weights are loaded on request."""

    def __init__(self, name: str, flag: str, allow_pickle: bool = False, in_4bit: bool = False) -> None:
        self.name = name
        self.flag = flag
        self.in_4bit = in_4bit
        self._files = files = ModelFiles(name, flag, allow_pickle)
        self._starts: dict[bool, Start] = {}
        self.adapter = files.adapters[-1] if files.adapters else None
        self.config = copy.deepcopy(files.config)
        if embedded := max((adapter.embedded for adapter in files.adapters), default=0):
            self.config.get_text_config().vocab_size = embedded
        if labels := max((adapter.score_count for adapter in files.adapters), default=0):
            self.config.num_labels = labels
        with files.explaining("cannot be found or opened"):
            location = next((each.location for each in files.adapters[::-1] if each.has_tokenizer), files.location)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(location, config=self.config, trust_remote_code=False)
            if is_multimodal(self.config) and not self.tokenizer.chat_template:
                self.tokenizer.chat_template = processor_template(files.location)
            stored = self.adapter.stored if self.adapter else getattr(self.config, CONFIG_KEY, {})
        if len(self.tokenizer) <= len(self.tokenizer.get_added_vocab()):
            raise UserError(f"{name} has no tokenizer files. Save the model's tokenizer into the same folder.")
        self._own_template = self.tokenizer.chat_template
        self._stored = checked_settings(stored, name)

    @classmethod
    def of(cls, settings: RunSettings | InferenceSettings, setting: str) -> "ModelSource":
        """The model that one of a command's settings names."""
        return cls(getattr(settings, setting), f"--{setting}", settings.allow_pickle, settings.load_in_4bit)

    @property
    def whole_model(self) -> str:
        """Its own name or folder, or that of the model under its adapters."""
        return self._files.location

    @property
    def position_limit(self) -> float:
        """The longest sequence that it can read; infinite if its config names none."""
        config = self.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if limit and limit > 0 else math.inf  # XLNet says -1 for none

    @property
    def context(self) -> int:
        """The longest sequence that the model is given unasked."""
        limit = min(self.position_limit, self._longrope_switch)
        return _CONTEXT_WITHOUT_POSITIONS if math.isinf(limit) else int(limit)

    @property
    def _longrope_switch(self) -> float:
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf

    @property
    def score_count(self) -> int:
        """Of its trained head; 0 for a plain language model."""
        own = self.config.num_labels if self._files.classifies else int(self._is_from_chat)
        return next((each.score_count for each in self._files.adapters[::-1] if each.score_count), own)

    @property
    def knows_dialogues(self) -> bool:
        """DeepSpeed-Chat's reward models have no template, but were trained on the markers."""
        return bool(self.tokenizer.chat_template) or self._is_from_chat

    @property
    def was_saved_here(self) -> bool:
        return bool(self._stored)

    @property
    def score_offset(self) -> float:
        return self._stored.get("score_offset", 0.0)

    @property
    def logit_scale(self) -> float:
        return self._stored.get("logit_scale", 1.0)

    @property
    def width(self) -> int:
        """Of its hidden states, or of its embeddings if the config names none."""
        named = getattr(self.config.get_text_config(), "hidden_size", None)
        return named or self.outline(scalar=bool(self.score_count)).get_input_embeddings().weight.shape[1]

    def weight_rms(self) -> float:
        """Of the whole model's blocks, without any adapters."""
        with self._files.explaining("cannot be loaded"):
            return weight_rms(self._files.weights, self.width)

    def chat_format(self, settings: TemplateSettings | None = None, tools: Tools = ()) -> ChatFormat:
        """As the model has it, but for what `settings` say."""
        names = [declared.name for declared in fields(TemplateSettings)] if settings else []
        options = TemplateOptions(**{name: getattr(settings, name) for name in names})
        embedded = getattr(self.config.get_text_config(), "vocab_size", math.inf)
        return ChatFormat(self.tokenizer, options, embedded=embedded, tools=tools)

    def check_length(self, longest: int, flags: str) -> None:
        """Refuse sequences that the model cannot take. `flags` are those that would shorten them."""
        if longest > self.position_limit:
            raise UserError(
                f"Sequences reach {longest} tokens, but {self.name} has only {self.position_limit} positions. "
                f"Lower {flags}."
            )
        if longest > (switch := self._longrope_switch):
            raise UserError(
                f"Sequences reach {longest} tokens. Beyond {switch}, {self.name} switches its position encoding for "
                f"the whole batch, so a row's result would depend on its neighbours. Lower {flags}."
            )

    def language_model(self, dtype: torch.dtype, device: torch.device, longest: int) -> LanguageModel:
        """Whole on `device`, and checked."""
        model = self.load_language_model(dtype).to(device)
        forget_stored_weights(model.transformer)
        choose_path(model, longest, self.name)
        model.tokens_per_pass = tokens_per_pass(self.config, device, dtype)
        return model

    def load_language_model(self, dtype: torch.dtype, dropout: float = 0.0) -> LanguageModel:
        """On the host or sharded by ZeRO-3, and yet to go through the self-check."""
        if self.score_count:
            raise UserError(f"{self.name} is a reward model. Give {self.flag} a causal language model.")
        transformer, missing = self._weights(language_class(self.config), self._config_with(dropout), dtype)
        self._refuse_missing(missing, "a causal language model")
        with self._files.explaining("cannot be loaded"):
            for adapter in self._files.adapters:
                transformer.generation_config = adapter.generation_config or transformer.generation_config
        return LanguageModel(transformer).eval()

    def load_scalar_model(self, dtype: torch.dtype, trained: bool, dropout: float = 0.0) -> ScalarModel:
        """With `trained` the head must be in the checkpoint; otherwise a missing one starts at zero."""
        self.check_scalar_head()
        transformer, missing = self._classifier(dtype, dropout, 1)
        if not isinstance(getattr(transformer, "score", None), torch.nn.Linear):
            raise UserError(f"{self.name} is not a decoder with a linear score head. Give {self.flag} one that is.")
        self._refuse_missing([name for name in missing if trained or not name.startswith("score.")])
        if missing:
            # Every pair starts as a tie, and the start does not depend on a seed.
            for parameter in transformer.score.parameters():
                parameter.data.zero_()
                getattr(parameter, "ds_tensor", parameter).data.zero_()  # this rank's shard, under ZeRO-3
        return ScalarModel(transformer, *((self.score_offset, self.logit_scale) if trained else ())).eval()

    def load_classifier(self, dtype: torch.dtype) -> Any:
        """As Transformers has it, with all its labels."""
        transformer, missing = self._classifier(dtype, 0.0, self.score_count)
        self._refuse_missing(missing)
        forget_stored_weights(transformer)
        return transformer.eval().requires_grad_(False)

    def outline(self, scalar: bool) -> Any:
        """The model's modules and shapes, with no weights."""
        if scalar:
            self.check_scalar_head()
        with self._files.explaining("cannot be loaded"):
            return build((classifier_class if scalar else language_class)(self.config), self.config)

    def fingerprint(self) -> str:
        """Of the weights and the config files, wherever the model lies."""
        return self._files.fingerprint()

    def round_to_nearest(self) -> None:
        """From now on, load finer weights as release 0.1.0 did."""
        self._files.dithers = False

    def saved_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What a model that runs in `dtype` is saved in."""
        return self._files.saved_dtype(dtype)

    def start_of(self, model: WrappedModel) -> Start:
        """What an adapter goes on that was trained on `model`, which was loaded from here."""
        return self._starts[isinstance(model, LanguageModel)]

    def check_scalar_head(self) -> None:
        """Refuse a family of models that cannot be given a score head."""
        if classifier_class(self.config) is None:
            raise UserError(
                f"Transformers runs {self.config.model_type} models neither as language models nor as classifiers, so "
                f"{self.name} cannot become a reward model. Give {self.flag} a model of another family."
            )

    def check_classifier(self) -> None:
        """Refuse a model that has no trained head."""
        if not self.score_count:
            advice = f"Train one with `d3rlhf reward`, and give its folder to {self.flag}."
            if not self._files.allow_pickle and Path(self._files.location, "pytorch_model.bin").is_file():
                advice = "If DeepSpeed-Chat saved it as one and you trust it, pass --allow_pickle."
            raise UserError(f"{self.name} has no trained head, so it cannot be a reward model. {advice}")

    @cached_property
    def _is_from_chat(self) -> bool:
        with self._files.explaining("cannot be loaded"):
            return is_chat_reward_model(self._files.weights)

    def _classifier(self, dtype: torch.dtype, dropout: float, labels: int) -> tuple[Any, list[str]]:
        config = self._config_with(dropout)
        config.num_labels = labels
        options = {}
        if self._is_from_chat:
            options["key_mapping"] = chat_key_mapping(build(classifier_class(config), config).base_model_prefix)
        transformer, missing = self._weights(classifier_class(config), config, dtype, **options)
        if self._is_from_chat:
            transformer._weight_conversions = []  # or Transformers would save it under the old names again
        return transformer, missing

    def _config_with(self, dropout: float) -> Any:
        config = copy.deepcopy(self._files.config)
        text = config.get_text_config() if is_multimodal(config) else config
        rates = [name for name, rate in vars(text).items() if _DROPOUT.search(name) and type(rate) in (int, float)]
        if dropout and not rates:
            raise UserError(f"{self.name} has no dropout to set. Leave the dropout flag out.")
        text.update(dict.fromkeys(rates if dropout else (), dropout))
        return config

    def _weights(self, model_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> tuple[Any, list[str]]:
        """The model, and the names of the weights that its files lack."""
        read = self._files.read
        transformer, missing, start = read(model_class, config, dtype, self.in_4bit, self._own_template, **options)
        self._starts[transformer.can_generate()] = start
        stacks = (each for name, each in transformer.named_parameters() if "experts" in name)
        if any(size * dtype.itemsize % 16 for each in stacks for size in whole_shape(each)[1:]):
            transformer.set_experts_implementation("eager")  # the grouped product wants rows of whole 16 bytes
        for parameter in tower_parameters(transformer):
            parameter.requires_grad_(False)
        rows = transformer.get_input_embeddings().num_embeddings
        # Other added tokens without an embedding do harm only in a row that has one, and that is refused.
        named = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id)
        if self.tokenizer.vocab_size > rows or any(token >= rows for token in named if token is not None):
            raise UserError(
                f"The tokenizer of {self.name} has {len(self.tokenizer)} tokens, but the model embeds only {rows}. "
                "Call resize_token_embeddings on the model and save it again."
            )
        return transformer, missing

    def _refuse_missing(self, missing: list[str], wanted: str = "a whole model") -> None:
        if missing:
            raise UserError(f"{self.name} lacks weights such as {missing[0]}. Give {self.flag} {wanted}.")
