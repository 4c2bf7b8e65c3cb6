"""PPO's models: where they come from, what memory they need and how they are loaded."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from data_utils.sources.base import hash_of
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.templates import split_defaults
from training.config.commands import PPOConfig
from training.config.roles import LORA_REVISION
from training.engine.ds_config import EngineConfig
from training.engine.placement import Placement
from training.engine.trained_model import TrainedModel
from training.environments.session import Sessions
from training.errors import UserError
from training.models.fast.decoding import LARGEST_COPY
from training.models.loading import ModelSource
from training.models.lora.four_bit import BYTES_PER_NUMBER, count_quantisable
from training.models.lora.layers import share_frozen, without_lora
from training.models.saving import stop_ids
from training.models.wrappers import LanguageModel, ScalarModel
from training.reporting.stopwatch import Stopwatch
from training.rewards.classifier import TextRewardModel
from training.rewards.mixture import RewardMixture
from training.rewards.scorer import Scorer
from training.rollout.decoder import Decoder
from training.rollout.experience import ROLLOUT_DTYPES, ExperienceMaker
from training.rollout.hybrid import HybridRollout
from training.rollout.protocol import Rollout
from training.trainer.default_rates import with_default_rate
from training.trainer.memory.estimate import RunPlan, ScorerPlan
from training.trainer.memory.plans import run_plan
from training.trainer.trainee import Trainee

logger = logging.getLogger(__name__)


class LoadedModels(NamedTuple):
    maker: ExperienceMaker
    critic: TrainedModel[ScalarModel] | None


class PPOModels:
    """Constructing one loads no weights. A reward model is either `reward`, on the actor's ids, or `text_model`."""

    def __init__(self, config: PPOConfig, lora_revision: int = LORA_REVISION) -> None:
        self.config = config
        self.mixture = RewardMixture(config, has_model=config.has_reward_model)
        environment = self.mixture.environment
        self.actor = self._open("actor_model_name_or_path")
        self.actor_format = self.actor.chat_format(config, environment.tools if environment else ())
        self.critic: ModelSource | None = None
        self.reward: ModelSource | None = None
        self.text_model: TextRewardModel | None = None
        if config.has_critic:
            self.critic = self._open("critic_model_name_or_path", otherwise=self.actor.name)
            config = with_default_rate(config, "critic_learning_rate", self.critic)
        self.config = config = with_default_rate(config, "actor_learning_rate", self.actor)
        self.actor_trainee = Trainee(config, "actor_", lora_revision)
        self._critic_trainee = Trainee(config, "critic_", lora_revision)  # its engine places a reward model too
        if config.reward_model_name_or_path:
            self._settle_reward_model(self._open("reward_model_name_or_path"))
        elif config.has_reward_model:
            self._settle_reward_model(self.critic or self._open("critic_model_name_or_path"))
        if config.critic_zero_stage and not (self.critic or self.reward):
            logger.info("There is no critic, and no reward model that --critic_zero_stage could shard.")
        if self.critic:
            self.critic_format = _matching_format(self.critic, self.actor, self.actor_format)

    @property
    def sources(self) -> list[tuple[ModelSource, EngineConfig]]:
        """Those that DeepSpeed places."""
        scalar = dict.fromkeys(filter(None, (self.critic, self.reward)))
        return [(self.actor, self.actor_trainee.engine), *((source, self._critic_trainee.engine) for source in scalar)]

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the other parts of the reward. Functions count by name, so that one can be mended before resuming."""
        found = {self.text_model.source.flag: self.text_model.source.fingerprint()} if self.text_model else {}
        if tools := self.actor_format.tools:  # the methods' code may be mended, but the prompts must stay
            found["--environment"] = hash_of(tools)
        return found | ({"--reward_function": " ".join(self.mixture.functions)} if self.mixture.functions else {})

    @cached_property
    def memory(self) -> RunPlan:
        """For the estimate, once the lengths are filled in. Each trained model may have a frozen copy."""
        config = self.config
        has_reference = config.has_reference and not config.actor_is_own_reference
        models = [self.actor_trainee.plan(self.actor, has_reference, config.offload_reference_model)]
        critic = self.critic
        if critic:
            models.append(self._critic_trainee.plan(critic, self.reward is critic, config.offload_reward_model))
        scorer = None
        source = self.text_model.source if self.text_model else self.reward
        if source and source is not critic:
            is_sharded = source is self.reward and self._critic_trainee.engine.stage == 3
            outline = source.outline(True)
            quantised = count_quantisable(outline) if source.in_4bit else 0
            saved = int(quantised * (1 - BYTES_PER_NUMBER / 2))  # against half precision
            scorer = ScorerPlan(outline.num_parameters() - saved, is_sharded, config.offload_reward_model)
        slots = 1 if config.vllm_server else config.per_device_generation_batch_size * config.group_size
        slots *= 2 if config.environment else 1  # an episode that waits for its tools holds a copy of its slot
        plan = replace(run_plan(config, models), cache_slots=slots, has_average=config.enable_ema, scorer=scorer)
        return replace(plan, copied_bytes=self._copied_bytes(plan))

    def _copied_bytes(self, plan: RunPlan) -> int:
        """At most."""
        config = self.config
        outline = plan.models[0].outline
        if config.rollout_dtype != "auto":
            return outline.parameters * ROLLOUT_DTYPES[config.rollout_dtype].itemsize
        never = plan.on_gpu or plan.tensor_size > 1 or config.load_in_4bit or config.enable_hybrid_engine
        is_copied = not (never or config.vllm_server) and outline.parameters * plan.element_bytes <= LARGEST_COPY
        return outline.in_blocks * plan.element_bytes if is_copied else 0

    def load(
        self,
        config: PPOConfig,
        placement: Placement,
        updates: int,
        stopwatch: Stopwatch,
        served: Callable[[TrainedModel[LanguageModel]], Rollout] | None = None,
    ) -> LoadedModels:
        """`config` has the limit of an answer by now. `served` makes the rollout, if a server samples."""
        sessions = self._sessions(config)  # before the weights, as it may refuse the template
        if sessions:  # a model's path must be exact for any prompt that `reset` may give
            reach = self._prompt_limit(config) + config.answer_limit
            placement = replace(placement, longest=max(placement.longest, reach))
        ranks = placement.ranks
        engine = self.actor_trainee.engine
        unpinned = config.unpin_actor_parameters or not (engine.hybrid or {}).get("pin_parameters", True)
        actor = self.actor_trainee.load("actor", self.actor, self.actor_format, placement, updates, unpinned)
        if config.rollout_dtype != "auto" and actor.weights.by_block:
            raise UserError(
                "--rollout_dtype needs the whole actor on each rank, and it fits only block by block. Leave it out."
            )
        critic = None
        if self.critic:
            critic = self._critic_trainee.load("critic", self.critic, self.critic_format, placement, updates)
        if self.critic and not self.critic.score_count:
            logger.info("  the critic starts from %s, with a head of zeros", self.critic.name)
        reference: Any = None
        if config.has_reference and config.actor_is_own_reference:
            logger.info("  reference: the actor without its LoRA")
            reference = partial(_base_of, actor)
        elif config.has_reference:

            def load_policy() -> LanguageModel:
                model = self.actor.load_language_model(placement.dtype)
                if actor.role.lora and engine.stage < 3 and ranks.parts == 1 and not config.offload_reference_model:
                    share_frozen(model, actor.model)
                return model

            reference = placement.frozen(load_policy, self.actor.name, engine, config.offload_reference_model).reading
        reward_model = None
        if self.reward:
            load_reward = partial(self.reward.load_scalar_model, placement.dtype, trained=True)
            offload = config.offload_reward_model
            reward_model = placement.frozen(load_reward, self.reward.name, self._critic_trainee.engine, offload).reading
        if self.text_model:
            logger.info("  reward model: %s, which reads text with its own tokenizer", self.text_model.source.name)
            size = config.per_device_training_batch_size * config.group_size
            self.text_model.load(placement.dtype, ranks.device, size, config.offload_reward_model)
        if len(self.mixture.weights) > 1 or self.mixture.functions:
            logger.info("  reward: %s", " ".join(f"{each:+g} x {name}" for name, each in self.mixture.weights.items()))
        communicates = actor.weights.by_block or ranks.tensor_size > 1
        if served:
            rollout = served(actor)
        else:
            rollout = HybridRollout(actor, bool(sessions)) if engine.hybrid else Decoder(actor.model, communicates)
        stops = stop_ids(actor.model, self.actor_format)
        limit = (self.reward or self.actor).position_limit
        scorer = Scorer(self.mixture, self.text_model, self.actor_format, ranks)
        maker = ExperienceMaker(
            config, actor, reference, reward_model, scorer, rollout, stops, limit, stopwatch, sessions
        )
        return LoadedModels(maker, critic)

    def _sessions(self, config: PPOConfig) -> Sessions | None:
        if (environment := self.mixture.environment) is None:
            return None
        logger.info("  environment: %s, with the tools %s", environment.name, ", ".join(environment.methods))
        return Sessions(environment, self.actor_format, self._prompt_limit(config))

    def _prompt_limit(self, config: PPOConfig) -> int:
        """With what an environment's `reset` adds."""
        room = min(source.context for source, _ in self.sources) - config.answer_limit - 1
        return min(config.max_prompt_seq_len or room, room)

    def _open(self, setting: str, otherwise: str = "") -> ModelSource:
        config = self.config
        name = getattr(config, setting) or otherwise
        return ModelSource(name, f"--{setting}", config.allow_pickle, config.load_in_4bit)

    def _settle_reward_model(self, source: ModelSource) -> None:
        """It reads the actor's token ids if they mean the same to it, and text otherwise."""
        config = self.config
        source.check_classifier()
        if source is self.critic or (
            config.reward_model_input == "dialogue"
            and config.reward_label is None
            and source.score_count == 1
            and _shares_vocabulary(source, self.actor)
            and _template(source) in (self.actor_format.template.bare, None)
            and (source.was_saved_here or not config.reward_model_name_or_path)
            and hasattr(source.outline(True), "score")
        ):
            self.reward = source
            if self.actor_format.after_stop and _template(source) and not source.was_saved_here:
                logger.warning(
                    "%s is read on the stop token, but its template goes on after that. If it was trained on the "
                    "last token, as TRL does it, give it to --reward_model_name_or_path too.",
                    source.name,
                )
        else:
            self.text_model = TextRewardModel(source, config.reward_label, config.reward_model_input == "answer")


@contextmanager
def _base_of(actor: TrainedModel[LanguageModel]) -> Iterator[LanguageModel]:
    with actor.weights.reading() as model, without_lora(model):
        yield model


def _template(source: ModelSource) -> str | None:
    return split_defaults(source.tokenizer.get_chat_template())[1] if source.tokenizer.chat_template else None


def _shares_vocabulary(source: ModelSource, actor: ModelSource) -> bool:
    return actor.tokenizer.get_vocab().items() <= source.tokenizer.get_vocab().items() and (
        actor.config.get_text_config().vocab_size <= source.config.get_text_config().vocab_size
    )


def _matching_format(critic: ModelSource, actor: ModelSource, chat_format: ChatFormat) -> ChatFormat:
    """The critic reads the actor's token ids as they are, so both must mean the same by them."""
    way_out = (
        f"Give it to --reward_model_name_or_path in place of {critic.flag}, or train the reward model from the actor: "
        f"d3rlhf reward --model_name_or_path {actor.name}"
    )
    if critic.score_count > 1:
        raise UserError(f"{critic.name} has {critic.score_count} labels, so it cannot be a critic. {way_out}")
    if not _shares_vocabulary(critic, actor):
        raise UserError(f"{critic.name} and {actor.name} have different vocabularies. {way_out}")
    if critic.score_count and _template(critic) not in (chat_format.template.bare, None):
        logger.warning("%s was saved with another prompt format than the actor's. %s", critic.name, way_out)
    critic.tokenizer.chat_template = chat_format.template.saved
    return critic.chat_format()
