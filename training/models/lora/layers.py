"""Puts LoRA into a model's own modules, so that the rest of the code sees no other class. Linear layers get PEFT's."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from training.config.roles import Lora
from training.errors import UserError
from training.models.libraries import load_peft
from training.models.lora import experts
from training.models.lora.targets import Factors, lora_targets, read_by_owner
from training.models.lora.token_rows import with_token_rows
from training.models.lora.update import Update
from training.models.overriding import shadowing
from training.models.shards import is_trained, whole_shape
from training.models.wrappers import ScalarModel, WrappedModel

_ADAPTER = "default"


def add_lora(model: WrappedModel, lora: Lora, flag: str, seed: int) -> None:
    """As in DeepSpeed-Chat, an adapted matrix is frozen, and the rest trains unless LoRA is to train alone."""
    peft = load_peft()
    transformer = model.transformer
    targets = lora_targets(transformer, lora.targets, flag)
    left_out = {name for name in targets if targets[name].is_stack} if lora.linear_only else read_by_owner(transformer)
    targets = {name: matrix for name, matrix in targets.items() if name not in left_out}
    linear = {name: matrix for name, matrix in targets.items() if not matrix.is_stack}
    if not targets:
        raise UserError(f"LoRA fits no such layer of {transformer.config.model_type} models. Name others with {flag}.")
    others = {parameter for parameter in model.parameters() if parameter.requires_grad}
    others -= {matrix.weight for matrix in targets.values()}
    with torch.random.fork_rng([]):  # the factors are drawn on the host
        torch.default_generator.manual_seed(seed)
        if linear:
            transposed = any(matrix.is_transposed for matrix in linear.values())
            config = peft.LoraConfig(
                r=lora.rank, lora_alpha=lora.alpha, target_modules=list(linear), fan_in_fan_out=transposed
            )
            peft.inject_adapter_in_model(config, transformer, _ADAPTER)
            del transformer.peft_config
        for matrix in targets.values():
            if matrix.is_stack:
                experts.adapt(matrix, lora.rank, lora.scale)
    if lora.alone:
        others = set(model.head.parameters()) if isinstance(model, ScalarModel) else set()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_lora(name) or parameter in others)
    model.eval()


def is_lora(parameter_name: str) -> bool:
    return ".lora_" in parameter_name


@contextmanager
def without_lora(model: WrappedModel) -> Iterator[None]:
    """The frozen base: the model as it was loaded, if LoRA trains alone."""
    with ExitStack() as stack:
        stack.enter_context(shadowing(model, "lora_is_off", True))
        for layer in _lora_layers(model).values():
            stack.enter_context(shadowing(layer, "forward", layer.base_layer.__call__))
        for module in model.modules():
            if experts.adapted_stacks(module):
                stack.enter_context(shadowing(module, "lora_scale", 0))
        for module in with_token_rows(model).values():
            stack.enter_context(shadowing(module, "lora_tokens", None))
        yield


def share_frozen(model: WrappedModel, adapted: WrappedModel) -> None:
    """`model` gives up its copy of each weight that is frozen in `adapted`, which has the same start."""
    for name, parameter in adapted.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            owner, _, attribute = name.replace(".base_layer.", ".").rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)


@torch.no_grad()
def take_lora(model: WrappedModel) -> Update:
    """What LoRA has learnt. `model`, which is whole, is left a plain one without it."""
    transformer = model.transformer
    update = Update()
    for name, layer in _lora_layers(model).items():
        up = layer.lora_B[_ADAPTER].weight.float() * layer.scaling[_ADAPTER]
        update.factors[name] = Factors(up, layer.lora_A[_ADAPTER].weight.data.float())
        transformer.set_submodule(name, layer.base_layer)
    for name, module in transformer.named_modules():
        for stack in experts.adapted_stacks(module):
            up, down = experts.factors_of(stack)
            update.factors[f"{name}.{stack.attribute}"] = Factors(up.float() * module.lora_scale, down.data.float())
            experts.remove_factors(stack)
    for name, module in with_token_rows(transformer).items():
        rows = module.weight[module.lora_tokens.to(module.weight.device)].float() + module.lora_rows
        update.rows[name] = dict(zip(module.lora_tokens.tolist(), rows, strict=True))
    for module in with_token_rows(model).values():
        del module.lora_rows
        module._buffers = module._buffers | {"lora_tokens": None}  # the dict is the trained model's too
    if isinstance(model, ScalarModel):
        update.score = {name: each.data.float() for name, each in transformer.score.named_parameters("score")}
    return update


def describe(model: WrappedModel, lora: Lora) -> tuple[str, str]:
    """What LoRA is on, and what else trains, in words for the log."""
    names = [name.rpartition(".")[2] for name in _lora_layers(model)]
    names += [f"each expert's {stack.attribute}" for each in model.modules() for stack in experts.adapted_stacks(each)]
    trained = {name: each for name, each in model.named_parameters() if is_trained(each)}
    in_lora = _count(each for name, each in trained.items() if is_lora(name))
    others = {name: each for name, each in trained.items() if not is_lora(name)}
    kinds = (name.removesuffix(".weight").split(".") for name in others)
    words = ("biases" if "bias" in parts[-1] else "norms" if "norm" in parts[-1] else parts[-1] for parts in kinds)
    return (
        f"LoRA of rank {lora.rank} on {', '.join(dict.fromkeys(names))} ({in_lora:,} weights)",
        f"{', '.join(dict.fromkeys(words))} ({_count(others.values()):,} weights)" if others else "",
    )


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(math.prod(whole_shape(parameter)) for parameter in parameters)


def _lora_layers(model: WrappedModel) -> dict[str, Any]:
    return {name: module for name, module in model.transformer.named_modules() if hasattr(module, "lora_A")}
