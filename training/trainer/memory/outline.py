"""The sizes of a model that its memory follows from."""

from dataclasses import dataclass
from typing import Any

from training.models.blocks import blocks_of
from training.models.lora import lora_targets


@dataclass(frozen=True)
class Outline:
    parameters: int
    in_blocks: int
    blocks: int
    width: int
    inner_width: int  # of a block's widest layer
    cached_width: int  # of a token's keys and values in one block
    vocabulary: int  # 0 for a score head
    adapted: int  # the parameters that LoRA goes on
    per_lora_rank: int

    @classmethod
    def of(cls, transformer: Any, scalar: bool, module_name: str | None, flag: str) -> "Outline":
        """`transformer` may be on the meta device."""
        config, blocks = transformer.config.get_text_config(), blocks_of(transformer)
        vocabulary, embedded = transformer.get_input_embeddings().weight.shape
        width = getattr(config, "hidden_size", embedded)
        heads = getattr(config, "num_attention_heads", None) or 1
        head_width = getattr(config, "head_dim", None) or width // heads
        in_blocks = [parameter for block in blocks for parameter in block.parameters()]
        targets = [module.weight for module in lora_targets(transformer, module_name, flag).values()]
        return cls(
            parameters=sum(parameter.numel() for parameter in transformer.parameters()),
            in_blocks=sum(parameter.numel() for parameter in in_blocks),
            blocks=max(len(blocks), 1),
            width=width,
            inner_width=getattr(config, "intermediate_size", None) or 4 * width,
            cached_width=2 * head_width * (getattr(config, "num_key_value_heads", None) or heads),
            vocabulary=0 if scalar else vocabulary,
            adapted=sum(weight.numel() for weight in targets),
            per_lora_rank=sum(sum(weight.shape) for weight in targets),
        )
