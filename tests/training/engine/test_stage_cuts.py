"""Where a pipeline is cut: by work, in which the head has a part and the embeddings have none."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from training.engine.staged_weights import _balanced_cuts

BLOCK = 4 * 8 * 8 + 3 * 8 * 16 + 2 * 8  # its weights


@pytest.mark.parametrize(
    ("head", "stages", "expected"),
    [(0, 2, [0, 6, 12]), (0, 4, [0, 3, 6, 9, 12]), (8, 2, [0, 8, 12]), (6, 3, [0, 5, 10, 12]), (100, 2, [0, 11, 12])],
)
def test_the_last_stage_has_fewer_blocks_the_larger_its_head(head, stages, expected):
    """`head` counts in blocks' weights, and half of the tokens go through it."""
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 12}
    with torch.device("meta"):
        transformer = transformers.LlamaModel(transformers.LlamaConfig(**sizes, vocab_size=50_000))
        model = SimpleNamespace(transformer=transformer, head=torch.nn.Linear(1, BLOCK * head or 8, bias=False))
    assert _balanced_cuts(model, stages) == expected
