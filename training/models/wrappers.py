"""A Transformers model behind one interface: a packed batch in, one number per wanted position out."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from data_utils.batching import PackedBatch
from data_utils.collators import pad_rows
from training.algorithms.nucleus import Support
from training.models.attention import AttentionPlan, PackedAttention
from training.models.blocks import text_part
from training.models.fp32_outputs import with_fp32_logits
from training.models.heads import HeadOutput, LogProbHead, ScalarHead, SequenceLoss, plain_head
from training.models.mixers import is_called_once, mixers_of
from training.models.overriding import overriding
from training.models.router import without_router_outputs


class WrappedModel(nn.Module):
    """The start-up self-check sets the flags. Without `packed`, the batch is padded and the plain pass runs."""

    head: Any  # each kind of model has its own
    lora_is_off = False  # within `without_lora`

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        without_router_outputs(transformer)
        self.packed = self.has_fast_layers = self.masks_left_padding = False
        self.carries_state = False  # whether it is packed, but has layers whose state our KV cache cannot hold
        self.has_window = False  # whether a layer sees less than the longest sequence
        self.has_usual_head = False  # whether our head gives its logits
        self.tokens_per_pass = math.inf  # fewer where a larger pass would only take more memory
        self._own_attention = transformer.config.get_text_config()._attn_implementation

    @property
    def config(self) -> Any:
        """DeepSpeed looks for it here."""
        return self.transformer.config

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def body(self) -> Any:
        """All but the head. Llama 4 gives itself as its base model."""
        base = self.transformer.base_model
        return text_part(self.transformer) if base.can_generate() else base

    @property
    def shares_prefixes(self) -> bool:
        """Whether every layer computes only once what the rows of a group start with."""
        return self.packed and not self.carries_state

    @property
    def decodes_packed(self) -> bool:
        """Otherwise its own `generate` runs, on left-padded prompts."""
        return self.shares_prefixes

    @property
    def pads(self) -> bool:
        """Whether some layers get all rows of a pass at the longest one's length."""
        return not self.packed or (self.carries_state and any(map(is_called_once, mixers_of(self.transformer))))

    def set_attention(self, implementation: str) -> None:
        """Of the text's layers. Those for images and sound never run."""
        self.config.get_text_config()._attn_implementation = implementation

    @contextmanager
    def attending(self, implementation: str) -> Iterator[None]:
        """Another implementation of attention, for a while."""
        chosen = self.config.get_text_config()._attn_implementation
        self.set_attention(implementation)
        try:
            yield
        finally:
            self.set_attention(chosen)

    def plain_attention(self) -> AbstractContextManager[None]:
        """For code that calls the Transformers model itself, with padded batches."""
        return self.attending(self._own_attention)

    def run_packed(self, input_ids: Tensor, positions: Tensor, plan: AttentionPlan) -> Tensor:
        """The last hidden states of a flat run of tokens, [tokens, width]."""
        output = self.body(
            input_ids=input_ids[None].to(self.device),
            position_ids=positions[None].to(self.device),
            use_cache=False,
            attention_plan=plan,
        )
        return output.last_hidden_state[0]

    def plan(self, batch: PackedBatch) -> PackedAttention:
        """Who attends to whom in the batch."""
        return PackedAttention(batch.segments, self.device, batch.wanted.unique().to(self.device))

    def wanted_packed(self, batch: PackedBatch, plan: PackedAttention | None = None) -> Tensor:
        """The last hidden states at the wanted positions, [positions, width]."""
        hidden = self.run_packed(batch.input_ids, batch.positions, plan or self.plan(batch))
        return hidden[batch.wanted.to(self.device)]

    def wanted_padded(self, batch: PackedBatch, module: nn.Module) -> Tensor:
        """The wanted rows of `module`'s logits or hidden states. Padding is on the right, where no token sees it."""
        input_ids, mask = pad_rows([row.ids for row in batch.rows], fill=0)
        output = module(input_ids=input_ids.to(self.device), attention_mask=mask.to(self.device), use_cache=False)
        states = output["logits"] if "logits" in output else output[0]  # a router's loss may come first
        wanted = torch.cat([index * mask.shape[1] + row.wanted for index, row in enumerate(batch.rows)])
        return states.flatten(0, 1)[wanted.to(self.device)]

    def wanted_hidden(self, batch: PackedBatch) -> Tensor:
        """[positions, width], by whichever path the model takes."""
        return self.wanted_packed(batch) if self.packed else self.wanted_padded(batch, self.body)


class LanguageModel(WrappedModel):
    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.head = LogProbHead(transformer.get_output_embeddings(), transformer.config.get_text_config())

    @property
    def generation_config(self) -> Any:
        return self.transformer.generation_config

    @contextmanager
    def generating_with(self, config: Any) -> Iterator[None]:
        """Replaced, not passed: `generate` fills unset values from the checkpoint's, such as a repetition penalty."""
        with overriding(self.transformer, "generation_config", config), with_fp32_logits(self.transformer):
            yield

    def generate(self, *inputs: Any, **options: Any) -> Any:
        """What a Hybrid Engine with kernels calls."""
        return self.transformer.generate(*inputs, **options)

    def forward(
        self,
        batch: PackedBatch,
        targets: Tensor,
        temperature: float = 1.0,
        with_entropy: bool = False,
        loss: SequenceLoss | None = None,
        support: Support | None = None,
    ) -> HeadOutput:
        """`targets` has the token that follows each wanted position, [positions]."""
        targets = targets.to(self.device)
        if self.has_usual_head:
            return self.head(self.wanted_hidden(batch), targets, temperature, with_entropy, loss, support)
        with with_fp32_logits(self.transformer):
            logits = self.wanted_padded(batch, self.transformer)
        return plain_head(logits, targets, temperature, with_entropy, loss, support)


class ScalarModel(WrappedModel):
    """A reward model or a critic. `offset` is subtracted from its head's output, which has no bias to hold it.

    `logit_scale` is only a record: the log-odds of a preference that one unit of score stands for.
    """

    def __init__(self, transformer: Any, offset: float = 0.0, logit_scale: float = 1.0) -> None:
        super().__init__(transformer)
        self.head = ScalarHead(transformer.score)
        self.offset = nn.Buffer(torch.tensor(offset), persistent=False)
        self.logit_scale = nn.Buffer(torch.tensor(logit_scale), persistent=False)

    def forward(self, batch: PackedBatch) -> Tensor:
        """The score or value at each wanted position, [positions]."""
        return self.head(self.wanted_hidden(batch)) - self.offset
