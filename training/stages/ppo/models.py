"""PPO's four models: where they come from, what memory they need and how they are loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from data_utils.chat_format import ChatFormat
from training.config.commands import PPOConfig
from training.config.roles import Role
from training.engine.ds_config import engine_config
from training.engine.placement import Placement
from training.engine.trained_model import TrainedModel
from training.errors import UserError
from training.memory.estimate import ModelPlan
from training.memory.plans import model_plan
from training.models.loading import ModelSource
from training.models.lora import without_lora
from training.models.saving import stop_ids
from training.models.wrappers import LanguageModel
from training.rollout.decoder import rollout_for
from training.rollout.hybrid import HybridRollout
from training.stages.ppo.experience import ExperienceMaker

logger = logging.getLogger(__name__)


class PPOModels:
    """Constructing one loads no weights."""

    def __init__(self, config: PPOConfig) -> None:
        self._config = config
        self._roles = Role.of(config, "actor_"), Role.of(config, "critic_")
        self.engine_configs = [engine_config(config, role) for role in self._roles]
        self.actor = ModelSource(config.actor_model_name_or_path, "--actor_model_name_or_path", config.allow_pickle)
        self.critic = ModelSource(config.critic_model_name_or_path, "--critic_model_name_or_path", config.allow_pickle)
        self.actor_format = self.actor.chat_format(config.prompt_format)
        self.critic_format = _matching_format(self.critic, self.actor, self.actor_format)

    def plans(self) -> list[ModelPlan]:
        config, (actor, critic), engines = self._config, self._roles, self.engine_configs
        has_reference = not config.actor_is_own_reference
        return [
            model_plan(
                self.actor.outline(False), False, actor, engines[0], has_reference, config.offload_reference_model
            ),
            model_plan(self.critic.outline(True), True, critic, engines[1], True, config.offload_reward_model),
        ]

    def load(self, placement: Placement, updates: int) -> ExperienceMaker:
        config, ranks, (actor_config, critic_config) = self._config, placement.ranks, self.engine_configs
        load_policy = partial(self.actor.load_language_model, placement.dtype)
        load_scorer = partial(self.critic.load_scalar_model, placement.dtype, trained=True)

        def trained(name: str, index: int, load: Any, unpinned: bool = False) -> TrainedModel[Any]:
            role, engine, source = self._roles[index], self.engine_configs[index], (self.actor, self.critic)[index]
            weights = placement.trainable(partial(load, dropout=role.dropout), source.name, role, engine, unpinned)
            return TrainedModel(name, weights, ranks, config, role, engine, updates)

        unpinned = config.unpin_actor_parameters or not (actor_config.hybrid or {}).get("pin_parameters", True)
        actor, critic = trained("actor", 0, load_policy, unpinned), trained("critic", 1, load_scorer)
        if config.actor_is_own_reference:
            logger.info("  reference: the actor without its LoRA")
            reference: Any = partial(_base_of, actor)
        else:
            frozen = placement.frozen(load_policy, self.actor.name, actor_config, config.offload_reference_model)
            reference = frozen.reading
        reward_model = placement.frozen(load_scorer, self.critic.name, critic_config, config.offload_reward_model)
        rollout = HybridRollout(actor) if actor_config.hybrid else rollout_for(actor.model)
        stops = stop_ids(actor.model, self.actor_format)
        return ExperienceMaker(
            config, actor, critic, reference, reward_model.reading, rollout, stops, self.critic.position_limit
        )


@contextmanager
def _base_of(actor: TrainedModel[LanguageModel]) -> Iterator[LanguageModel]:
    with actor.weights.reading() as model, without_lora(model):
        yield model


def _matching_format(critic: ModelSource, actor: ModelSource, chat_format: ChatFormat) -> ChatFormat:
    """The critic reads the actor's token ids as they are, so both must mean the same by them."""
    critic.check_classifier()
    way_out = f"Train the reward model from the actor: d3rlhf reward --model_name_or_path {actor.name}"
    if not actor.tokenizer.get_vocab().items() <= critic.tokenizer.get_vocab().items() or (
        actor.config.get_text_config().vocab_size > critic.config.get_text_config().vocab_size
    ):
        raise UserError(f"{critic.name} and {actor.name} have different vocabularies. {way_out}")
    if critic.tokenizer.chat_template and critic.tokenizer.get_chat_template() != chat_format.template:
        logger.warning("%s was saved with another prompt format than the actor's. %s", critic.name, way_out)
    critic.tokenizer.chat_template = chat_format.template
    return critic.chat_format("chat_template")
