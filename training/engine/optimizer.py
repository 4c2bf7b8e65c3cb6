"""AdamW and its learning-rate schedule."""

import logging
from collections.abc import Callable

import torch
from torch import nn
from transformers import get_scheduler

from training.config.roles import Role
from training.config.run import RunSettings
from training.errors import UserError
from training.models.lora.layers import is_lora
from training.models.shards import whole_shape

logger = logging.getLogger(__name__)


class ScheduledAdamW:
    """The rates follow from the count of updates alone, so that is all a checkpoint needs of the schedule."""

    def __init__(self, model: nn.Module, role: Role, settings: RunSettings, total_steps: int) -> None:
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_matrix = len(whole_shape(parameter)) > 1
                groups.setdefault((is_lora(name), is_matrix), []).append(parameter)
        kinds = sorted(groups, reverse=True)  # LoRA's rate is the one that is reported
        self._peaks = [role.lora.learning_rate if lora and role.lora else role.learning_rate for lora, _ in kinds]
        self._decays = [role.weight_decay if is_matrix else 0.0 for _, is_matrix in kinds]
        self.optimizer = torch.optim.AdamW(
            [{"params": groups[kind]} for kind in kinds],
            weight_decay=0.0,
            betas=(settings.adam_beta1, settings.adam_beta2),
            fused=True,
        )
        if role.waits and role.waits >= total_steps:
            raise UserError(
                f"The run has {total_steps} optimizer steps, so the actor would not learn. Lower --critic_warmup_steps."
            )
        self._waits = role.waits
        self._schedule = _schedule(self._peaks[0], settings, total_steps - role.waits)
        self.updates = 0

    @property
    def learning_rate(self) -> float:
        return self._peaks[0] * self.factor(self.updates)

    def factor(self, updates: int) -> float:
        """The share of the peak rate, after so many updates."""
        return self._schedule(updates - self._waits) if updates >= self._waits else 0.0

    def set_rates(self) -> None:
        """The decay too: ZeRO-3's universal loader gives every group the first one's."""
        for group, peak, decay in zip(self.optimizer.param_groups, self._peaks, self._decays, strict=True):
            group.update(lr=peak * self.factor(self.updates), weight_decay=decay)

    def forget_trial_step(self) -> None:
        """Under ZeRO-0 in half precision DeepSpeed takes an empty step, which would upset Adam's bias correction."""
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].zero_()

    def resume(self, updates: int) -> None:
        self.updates = updates
        for state in self.optimizer.state.values():
            if "step" in state:  # that loader also gives them one counter, which each would advance
                state["step"] = state["step"].clone()


def _schedule(peak: float, settings: RunSettings, total_steps: int) -> Callable[[int], float]:
    if settings.lr_scheduler_type == "polynomial":
        # Transformers' version divides by the steps after the warm-up, and ends at 1e-7.
        if settings.num_warmup_steps >= total_steps or peak <= 1e-7:
            raise UserError(
                f"--lr_scheduler_type polynomial needs a learning rate above 1e-7 and a warm-up shorter than the "
                f"run's {total_steps} optimizer steps."
            )
    elif settings.num_warmup_steps >= total_steps:
        logger.warning("The warm-up lasts all %d optimizer steps; the peak learning rate is never used.", total_steps)
    # Transformers' "constant" ignores the warm-up.
    name = "constant_with_warmup" if settings.lr_scheduler_type == "constant" else settings.lr_scheduler_type
    stand_in = torch.optim.SGD([torch.zeros(())], lr=peak)
    return get_scheduler(name, stand_in, settings.num_warmup_steps, total_steps).lr_lambdas[0]
