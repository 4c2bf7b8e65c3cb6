"""DPO's reference log-probs. They are computed once, before training, so no second model is ever in memory."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_utils.common.progress import with_progress
from data_utils.phases import cache
from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.models.fast.backends import without_kernels_per_shape
from training.models.loading import ModelSource
from training.models.passes import passes_alone
from training.models.wrappers import LanguageModel
from training.objectives.preference import DPOObjective, Pair

logger = logging.getLogger(__name__)

_REVISION = 1  # raise it when the same model and pairs would give other numbers
_SIDES = ("chosen", "rejected")
_FILE = "log_probs"


def reference_log_probs(
    count: int,
    row_at: Callable[[int], Pair],
    objective: DPOObjective,
    model: TrainedModel[LanguageModel],
    source: ModelSource,
    settings: SupervisedSettings,
) -> Tensor:
    """[count, 2], from the cache or from `model`, which is still as `source` has it. All ranks call it together."""
    made_of = [_REVISION, source.fingerprint(), model.model.transformer.dtype, objective.max_length]
    made_of += ["nf4"] * source.in_4bit
    digest = hashlib.sha256(str(made_of).encode())
    lengths = np.zeros(count, np.int64)
    for place in range(count):
        row = row_at(place)
        for ids in (row[side] for side in _SIDES):
            digest.update(len(ids).to_bytes(8) + ids.numpy().tobytes())
            lengths[place] += len(ids)
    folder = cache.cache_folder(settings.data_output_path) / f"reference-{digest.hexdigest()[:24]}"
    # With caches of their own, one node may have it and another not.
    is_missing = model.ranks.any(cache.read_manifest(folder) is None)
    logger.info("  reference log-probs of %s pairs: %s", f"{count:,}", "computing" if is_missing else "cache hit")
    if is_missing:
        values = _computed(lengths.tolist(), row_at, objective, model, settings.per_device_eval_batch_size)

        def build(fresh: Path) -> cache.Manifest:
            cache.write_columns(fresh, _FILE, dict(zip(_SIDES, values.T.contiguous().numpy(), strict=True)))
            return {"sources": [{"name": source.name}], "rows": count}

        cache.open_or_build(folder, build, rebuild=False)
    columns = cache.read_columns(folder, _FILE)
    return torch.from_numpy(np.stack([columns[side] for side in _SIDES], axis=1))


@torch.no_grad()
def _computed(
    lengths: list[int],
    row_at: Callable[[int], Pair],
    objective: DPOObjective,
    model: TrainedModel[LanguageModel],
    size: int,
) -> Tensor:
    ranks = model.ranks
    longest_first = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    own = longest_first[ranks.replica :: ranks.replicas]
    values = torch.zeros(len(lengths), 2)
    with without_kernels_per_shape(ranks.device, model.model.transformer.dtype), model.weights.reading() as reference:
        for at, _ in enumerate(with_progress(iter(own), "reference log-probs", len(own))):
            if at % size == 0:
                for places in passes_alone(own[at : at + size], lengths.__getitem__, size, reference):
                    values[places] = objective.log_probs(reference, [row_at(place) for place in places]).cpu()
    return torch.stack(ranks.gather_over_replicas(values.flatten())).sum(dim=0).view(-1, 2).cpu()
