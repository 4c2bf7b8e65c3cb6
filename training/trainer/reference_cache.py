"""The reference log-probs of DPO and KTO. They are computed before training, so no second model is ever in memory.

In half precision a result depends on the shape of its pass, so each row's comes from the very pass that first trains
or evaluates it. Otherwise rounding would read as a margin.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_utils.batching import shared_prefix_length
from data_utils.common.progress import with_progress
from data_utils.phases import cache
from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.models.fast.backends import without_kernels_per_shape
from training.models.loading import ModelSource
from training.models.stored_weights import stored_weights
from training.models.wrappers import LanguageModel
from training.objectives.preference import AnswerObjective, Row
from training.trainer.step import as_in_training, passes_by_replica

logger = logging.getLogger(__name__)

_REVISION = 1  # raise it when the same model and pairs would give other numbers
_FILE = "log_probs"


class Batch(NamedTuple):
    """Rows that are cut into passes together, such as a step's or the held-out ones."""

    places: list[int]
    is_trained: bool


class _Pass(NamedTuple):
    replica: int
    places: list[int]
    is_new: list[bool]  # by row, whether no earlier pass has it
    is_trained: bool


def reference_log_probs(
    batches: Sequence[Batch],
    row_at: Callable[[int], Row],
    objective: AnswerObjective,
    model: TrainedModel[LanguageModel],
    source: ModelSource,
    settings: SupervisedSettings,
    max_length: int,
) -> Tensor:
    """[rows, sides], from the cache or from `model`, which is still as `source` has it. All ranks call it together."""
    dtype = model.model.transformer.dtype
    made_of = [_REVISION, source.fingerprint(), dtype, max_length, *["nf4"] * source.in_4bit]
    digest = hashlib.sha256(str(made_of).encode())
    tokens = []
    for row in map(row_at, range(1 + max(max(batch.places) for batch in batches))):
        tokens.append(objective.tokens(row))
        digest.update(_as_hashed(row, objective))
    passes = list(_passes(batches, tokens, model, settings))
    if dtype != torch.float32:
        digest.update(str([passes, model.ranks.tensor_size, model.ranks.each(lambda: _arithmetic(model))]).encode())
    folder = cache.cache_folder(settings.data_output_path) / f"reference-{digest.hexdigest()[:24]}"
    # With caches of their own, one node may have it and another not.
    is_missing = model.ranks.any(cache.read_manifest(folder) is None)
    logger.info("  reference log-probs of %s rows: %s", f"{len(tokens):,}", "computing" if is_missing else "cache hit")
    if is_missing:
        values = _computed(len(tokens), passes, row_at, objective, model)

        def build(fresh: Path) -> cache.Manifest:
            cache.write_columns(fresh, _FILE, dict(zip(objective.sides, values.T.contiguous().numpy(), strict=True)))
            return {"sources": [{"name": source.name}], "rows": len(tokens)}

        cache.open_or_build(folder, build, rebuild=False)
    columns = cache.read_columns(folder, _FILE)
    return torch.from_numpy(np.stack([columns[side] for side in objective.sides], axis=1))


def _as_hashed(row: Row, objective: AnswerObjective) -> bytes:
    """A row's tokens, and where their scoring starts unless that is after a pair's common start."""
    scored = objective.scored(row)
    content = b"".join(len(ids).to_bytes(8) + ids.numpy().tobytes() for ids, *_ in scored)
    start = scored[0].start
    is_implied = len(scored) == 2 and start == shared_prefix_length([each.ids for each in scored])
    return content if is_implied else content + f"{objective.sides} from {start}".encode()


def _passes(
    batches: Sequence[Batch], tokens: list[int], model: TrainedModel[LanguageModel], settings: SupervisedSettings
) -> Iterator[_Pass]:
    """Those of all replicas that have a new row."""
    is_seen = np.zeros(len(tokens), bool)
    for places, is_trained in batches:
        size = settings.per_device_train_batch_size if is_trained else settings.per_device_eval_batch_size
        for replica, cuts in enumerate(passes_by_replica(model, [tokens[place] for place in places], size)):
            for in_pass in ([places[at] for at in cut] for cut in cuts):
                if not is_seen[in_pass].all():
                    yield _Pass(replica, in_pass, (~is_seen[in_pass]).tolist(), is_trained)
                    is_seen[in_pass] = True


def _arithmetic(model: TrainedModel[LanguageModel]) -> str:
    """What else decides how a pass rounds."""
    device = model.ranks.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else dict(torch.cpu.get_capabilities())
    kept_in_fp32 = any(each.dtype == torch.float32 for each in model.model.parameters())
    dithers = stored_weights(model.model.transformer).dithers
    split = f" over {ranks}" if (ranks := model.ranks.sequence_size) > 1 else ""
    return f"{torch.__version__} {hardware} {torch.get_num_threads()} {kept_in_fp32} {dithers}{split}"


@torch.no_grad()
def _computed(
    count: int,
    passes: list[_Pass],
    row_at: Callable[[int], Row],
    objective: AnswerObjective,
    model: TrainedModel[LanguageModel],
) -> Tensor:
    ranks = model.ranks
    own = [each for each in passes if each.replica == ranks.replica]
    values = torch.zeros(count, len(objective.sides))
    with without_kernels_per_shape(ranks.device, model.model.transformer.dtype), model.weights.reading() as reference:
        for _, places, is_new, is_trained in with_progress(iter(own), "reference log-probs", len(own)):
            rows = list(map(row_at, places))
            forward = as_in_training(model, reference, objective, rows) if is_trained else reference
            values[torch.tensor(places)[is_new]] = objective.log_probs(forward, rows).cpu()[is_new]
    return torch.stack(ranks.gather_over_replicas(values.flatten())).sum(dim=0).view_as(values).cpu()
