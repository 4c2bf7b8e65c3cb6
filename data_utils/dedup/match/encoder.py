"""The sentence encoder: the only part of deduplication that needs torch."""

import json
import logging
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers.utils import ModelOutput, cached_file
from transformers.utils import logging as library_logging

from data_utils.dedup.kernels.hashing import Array
from data_utils.errors import DataError, summary_of

logger = logging.getLogger(__name__)

_TOKENS_PER_BATCH = {"cpu": 1024, "other": 2**16}  # on a CPU, activations should stay in its cache
_MULTILINGUAL_SHARE = 0.2


class Encoder:
    def __init__(self, name: str) -> None:
        had_bars = library_logging.is_progress_bar_enabled()
        library_logging.disable_progress_bar()
        try:
            _refuse_pickles(name)
            options = {"use_safetensors": True, "use_kernels": False}  # its kernels are code from the Hub
            self._model = SentenceTransformer(name, trust_remote_code=False, model_kwargs=options)
            vocabulary = self._model.tokenizer.get_vocab()
        except Exception as error:  # the network, the Hub and each kind of module have errors of their own
            logger.debug("Loading %s failed", name, exc_info=True)
            raise DataError(
                f"The encoder {name} cannot be loaded ({summary_of(error)}). "
                "Check the network, or name a sentence-transformers model with safetensors weights."
            ) from None
        finally:
            if had_bars:
                library_logging.enable_progress_bar()
        # To an English encoder, all texts in another script look alike.
        foreign = sum(token[-1:].isalpha() and "LATIN" not in unicodedata.name(token[-1], "") for token in vocabulary)
        self.reads_every_script = foreign > _MULTILINGUAL_SHARE * len(vocabulary)

    def embed(self, texts: Sequence[str], threads: int | None) -> Array:
        """Unit vectors in FP16."""
        distinct = list(dict.fromkeys(texts))
        vectors = np.empty((len(distinct), self._model.get_embedding_dimension() or 0), np.float16)
        before = torch.get_num_threads()
        torch.set_num_threads(threads or before)
        try:
            for batch in self._batches(distinct) if distinct else ():
                vectors[batch] = self._model.encode(
                    [distinct[at] for at in batch],
                    batch_size=len(batch),
                    normalize_embeddings=True,
                    show_progress_bar=False,
                )
        finally:
            torch.set_num_threads(before)  # a training run may follow in this process
        places = {text: at for at, text in enumerate(distinct)}
        return vectors[[places[text] for text in texts]]

    def word_vectors(self) -> tuple[list[str], Array]:
        """The words that its vocabulary holds whole, and their input embeddings."""
        tokenizer = self._model.tokenizer
        model: Any = self._model.transformers_model
        if model is None:
            raise DataError("--methods word_vectors needs an --encoder that is a transformer.")
        ids = sorted(tokenizer.get_vocab().values())
        words = tokenizer.batch_decode([[each] for each in ids])
        again = tokenizer(words, add_special_tokens=False)["input_ids"]
        whole = [at for at, word in enumerate(words) if again[at] == [ids[at]] and word.strip().isalnum()]
        vectors = model.get_input_embeddings().weight.detach()[[ids[at] for at in whole]]
        return [words[at] for at in whole], vectors.float().cpu().numpy()

    def _batches(self, texts: list[str]) -> Iterator[Array]:
        """By their count of tokens, so that next to no padding is computed."""
        limit = self._model.max_seq_length or 512
        if callable(self._model.tokenizer):
            ids = self._model.tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
            lengths = np.array(list(map(len, ids)))
        else:
            lengths = np.array([len(text) // 4 + 1 for text in texts])
        order = np.argsort(-lengths, kind="stable")
        budget = _TOKENS_PER_BATCH["cpu" if self._model.device.type == "cpu" else "other"]
        while len(order):
            size = max(budget // max(lengths[order[0]], 1), 1)
            yield order[:size]
            order = order[size:]


class AttentionEncoder(Encoder):
    """Its mean weights each token by the attention that the last layer pays to it."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        model = self._model.transformers_model
        poolings = [module.pooling_mode for module in self._model if isinstance(module, Pooling)]
        if model is None or not getattr(model.config, "num_hidden_layers", 0) or poolings != ["mean"]:
            raise DataError(f"--methods attention needs an encoder with attention layers and mean pooling, not {name}.")
        model.set_attn_implementation("eager")  # the fused kernels do not give their weights
        tokenizer = self._model.tokenizer
        markers = torch.tensor([each for each in tokenizer.all_special_ids if each != tokenizer.unk_token_id])
        model.forward = partial(_weighted_states, model.forward, markers)


def _weighted_states(forward: Callable[..., ModelOutput], markers: torch.Tensor, **inputs: torch.Tensor) -> ModelOutput:
    output = forward(**inputs, output_attentions=True)
    ids = inputs["input_ids"]
    is_token = inputs["attention_mask"]
    received = (output["attentions"][-1].mean(dim=1) * is_token[:, :, None]).sum(dim=1)  # [batch, tokens]
    # A head with nothing to look for rests on [CLS] or [SEP].
    weights = (received * ~torch.isin(ids, markers.to(ids.device)) + 1e-6) * is_token
    weights *= is_token.sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
    output["last_hidden_state"] = output["last_hidden_state"] * weights[:, :, None]
    return output


def _refuse_pickles(name: str) -> None:
    """`use_safetensors` covers the transformer, but not the modules after it."""

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    for module in json.loads(Path(listing).read_text()) if (listing := find("modules.json")) else ():
        has_weights = not module["type"].endswith((".Transformer", ".Pooling", ".Normalize"))
        folder = Path(module["path"])
        if has_weights and not find(str(folder / "model.safetensors")) and find(str(folder / "pytorch_model.bin")):
            raise ValueError(f"the weights of {folder} are a pickle, which is never loaded")


def load_encoder(name: str, by_attention: bool = False) -> Encoder:
    """A process holds one at a time."""
    return _load(name, by_attention)


@lru_cache(maxsize=1)
def _load(name: str, by_attention: bool) -> Encoder:
    return AttentionEncoder(name) if by_attention else Encoder(name)


def check_encoder(name: str, by_attention: bool) -> None:
    """A task that fails early if a worker cannot load it."""
    load_encoder(name, by_attention)
