"""A folder for Transformers and the servers that read its format."""

from pathlib import Path

import torch

from training.errors import UserError
from training.models.loading import ModelSource
from training.models.saving import follow_umask, save_model, without_progress_bars
from training.models.wrappers import LanguageModel


def load_language_model(source: ModelSource, dtype: torch.dtype) -> LanguageModel:
    """With an adapter merged in."""
    model = source.load_language_model(dtype)
    _check_finite(model, source.name, dtype)
    return model


def save_reward_model(source: ModelSource, dtype: torch.dtype, folder: Path) -> None:
    """With its offset. A classifier from elsewhere stays as it is, since our template would change its scores."""
    is_from_deepspeed_chat = source.knows_dialogues and not source.tokenizer.chat_template
    if source.was_saved_here or is_from_deepspeed_chat:
        model = source.load_scalar_model(dtype, trained=True)
        _check_finite(model, source.name, dtype)
        save_model(model, source.chat_format(), folder)
        return
    classifier = source.load_classifier(dtype)
    _check_finite(classifier, source.name, dtype)
    with without_progress_bars():
        classifier.save_pretrained(folder)
    follow_umask(folder, "config.json")
    source.tokenizer.save_pretrained(folder)


def _check_finite(model: torch.nn.Module, name: str, dtype: torch.dtype) -> None:
    for key, weight in model.named_parameters():
        if weight.numel() and not all(bound.isfinite() for bound in weight.aminmax()):
            advice = "Try --dtype bf16." if dtype == torch.float16 else "The model is damaged, or its run diverged."
            raise UserError(f"{name} has weights that are not finite, in {key}. {advice}")
