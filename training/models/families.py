"""Which of Transformers' classes holds a checkpoint, as a language model and as a sequence classifier."""

import copy
import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations import deepspeed as zero3
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

from training.models.blocks import is_multimodal, text_part
from training.models.overriding import overriding


def language_class(config: PreTrainedConfig) -> Any:
    """The checkpoint's own. For some multimodal ones, `AutoModelForCausalLM` would keep only the text part."""
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    if whole is None or config.is_encoder_decoder or (causal and causal.__name__ in (config.architectures or ())):
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM


def classifier_class(config: PreTrainedConfig) -> Any:
    """The family's own, or else one made as Transformers makes its own. None if it is no language model either."""
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return AutoModelForSequenceClassification
    config_class: Any = type(config)
    language_model = language_class(config)._model_mapping.get(config_class, None)
    return language_model and _generic_classifier(language_model, config_class)


def without_zero3() -> AbstractContextManager[None]:
    """Transformers builds whole models for a while, even if it was told to shard them."""
    return overriding(zero3, "_hf_deepspeed_config_weak_ref", None)


def build(model_class: Any, config: PreTrainedConfig) -> Any:
    """A model of one of those classes on the meta device: its modules and shapes, with no weights."""
    with torch.device("meta"), without_zero3():
        if issubclass(model_class, PreTrainedModel):
            return model_class._from_config(copy.deepcopy(config))
        return model_class.from_config(copy.deepcopy(config), trust_remote_code=False)


def as_auto_classifier(classifier: Any) -> Any:
    """Where only the text part has a classifier in Transformers, that one, so that its Auto class opens the result."""
    config = classifier.config
    text_config = config.get_text_config()
    known = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) in known or not is_multimodal(config):
        return classifier
    if type(text_config) not in known and not classifier.base_model.can_generate():  # as Llama 4's only base does
        return classifier
    text_classifier = build(classifier_class(text_config), text_config)
    if type(text_classifier.base_model) is not type(text_part(classifier)):
        return classifier
    setattr(text_classifier, text_classifier.base_model_prefix, text_part(classifier))
    text_classifier.score = classifier.score
    text_classifier.config.num_labels = config.num_labels
    return text_classifier


class _GenericClassifier(GenericForSequenceClassification):
    """The pass that it replaces asks the base model for attention weights, which state-space models lack."""

    def forward(self: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        """`logits` are those of each row's last token, [rows, labels]. Padding is on the right."""
        hidden = text_part(self)(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]
        last = -1 if attention_mask is None else attention_mask.sum(dim=1) - 1
        return SequenceClassifierOutput(logits=self.score(hidden[torch.arange(len(hidden)), last]))


@functools.cache
def _generic_classifier(language_model: Any, config_class: type) -> type:
    family = next(base for base in language_model.__mro__ if base.__name__.endswith("PreTrainedModel"))
    base_model: Any = MODEL_MAPPING.get(config_class, language_model)
    attributes = {
        "config_class": config_class,
        "base_model_prefix": base_model.base_model_prefix,
        # Transformers looks there for what the family supports, and renames old weights only for its own classes.
        "__module__": language_model.__module__,
    }
    name = config_class.__name__.removesuffix("Config") + "ForSequenceClassification"
    return type(name, (_GenericClassifier, family), attributes)
