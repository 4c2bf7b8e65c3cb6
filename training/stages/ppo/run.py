"""Stage 3: sets up the four models and runs PPO."""

import copy
import logging
import math
from contextlib import closing
from typing import Any

from data_utils.chat_format import ChatFormat
from data_utils.splits import Phase
from training.config.commands import PPOConfig
from training.engine.ds_config import ZeroConfig, read_zero_config
from training.engine.ranks import Ranks
from training.engine.runtime import choose_dtype, start_ranks
from training.engine.trained_model import TrainedModel
from training.errors import UserError
from training.loop import StepPlan, run_steps
from training.models.loading import ModelSource
from training.models.saving import stop_ids
from training.reporting.run_folder import RunFolder
from training.stages.finishing import save_and_finish
from training.stages.phase_data import load_phase, open_corpus
from training.stages.ppo.experience import ExperienceMaker
from training.stages.ppo.learner import PPOLearner, batch_sizes

logger = logging.getLogger(__name__)

LENGTH_FLAGS = "--max_prompt_seq_len or --max_answer_seq_len"
_DEFAULT_EVAL_ROWS = 64


def run_ppo(config: PPOConfig) -> dict[str, Any]:
    """Run PPO, save `actor/` and `critic/` to `config.output_dir`, and return the summary."""
    corpus = open_corpus(config, Phase.PPO)
    folder = RunFolder(config, inputs=[config.actor_model_name_or_path, config.critic_model_name_or_path])
    zero = [
        read_zero_config(stage, config.ds_config_dir) for stage in (config.actor_zero_stage, config.critic_zero_stage)
    ]
    actor = ModelSource(config.actor_model_name_or_path, "--actor_model_name_or_path", config.allow_pickle)
    critic = ModelSource(config.critic_model_name_or_path, "--critic_model_name_or_path", config.allow_pickle)
    chat_format = actor.chat_format(config.prompt_format)
    critic_format = _matching_format(critic, actor, chat_format)
    data = load_phase(config, corpus, Phase.PPO, chat_format, config.max_prompt_seq_len)
    del corpus  # a user's loader may hold all its rows
    longest = data.longest + config.max_answer_seq_len
    for source in (actor, critic):
        source.check_length(longest, LENGTH_FLAGS)
    eval_prompts = [row["prompt"] for row in data.eval_rows(config, _DEFAULT_EVAL_ROWS)]

    ranks = start_ranks()
    generation_batch, training_batch = batch_sizes(config, ranks.size)
    plan = StepPlan.of(len(data.train), generation_batch * config.generation_batches, config)
    if training_batch > plan.batch_size:
        logger.warning(
            "A pool holds %d answers, so an update takes that many and not %d. Raise --generation_batches.",
            *(plan.batch_size, training_batch),
        )
    updates = config.ppo_epochs * sum(math.ceil(len(rows) / training_batch) for rows in plan)
    maker = _load_models(config, ranks, (actor, critic), zero, chat_format, longest, updates)
    with closing(maker.actor), closing(maker.critic), folder.running():
        learner = PPOLearner(config, maker)
        summary = run_steps(
            Phase.PPO.label,
            plan,
            lambda step, rows: learner.step(step, [data.train[row]["prompt"] for row in rows]),
            (lambda: learner.evaluate(eval_prompts)) if eval_prompts else None,
            config.eval_interval,
            folder,
            ranks,
        )
        summary |= {"data": data.counts(), "eval_rows": len(eval_prompts)}
        if eval_prompts:
            before, after = summary["before"], summary["after"]
            logger.info(
                f"  held-out reward {before['eval_reward']:.3g} +/- {before['eval_reward_margin']:.2g} -> "
                f"{after['eval_reward']:.3g} +/- {after['eval_reward_margin']:.2g}, "
                f"KL {after['eval_kl']:.2f} per answer"
            )
        save_and_finish(folder, {"actor": (maker.actor, chat_format), "critic": (maker.critic, critic_format)}, summary)
    return summary


def _matching_format(critic: ModelSource, actor: ModelSource, chat_format: ChatFormat) -> ChatFormat:
    """The critic reads the actor's token ids as they are, so both must mean the same by them."""
    critic.check_reward_model()
    way_out = f"Train the reward model from the actor: d3rlhf reward --model_name_or_path {actor.name}"
    if not actor.tokenizer.get_vocab().items() <= critic.tokenizer.get_vocab().items() or (
        actor.config.get_text_config().vocab_size > critic.config.get_text_config().vocab_size
    ):
        raise UserError(f"{critic.name} and {actor.name} have different vocabularies. {way_out}")
    if critic.tokenizer.chat_template and critic.tokenizer.get_chat_template() != chat_format.template:
        logger.warning("%s was saved with another prompt format than the actor's. %s", critic.name, way_out)
    critic.tokenizer.chat_template = chat_format.template
    return critic.chat_format("chat_template")


def _load_models(
    config: PPOConfig,
    ranks: Ranks,
    sources: tuple[ModelSource, ModelSource],
    zero: list[ZeroConfig],
    chat_format: ChatFormat,
    longest: int,
    updates: int,
) -> ExperienceMaker:
    dtype = choose_dtype(config.dtype, ranks.device)
    policy = sources[0].language_model(dtype, ranks.device, longest)
    scorer = sources[1].scalar_model(dtype, ranks.device, longest + 1, trained=True)
    reference, reward_model = copy.deepcopy(policy).requires_grad_(False), copy.deepcopy(scorer).requires_grad_(False)
    actor = TrainedModel(
        "actor",
        policy,
        ranks,
        config,
        zero[0],
        learning_rate=config.actor_learning_rate,
        weight_decay=config.actor_weight_decay,
        total_steps=updates,
    )
    critic = TrainedModel(
        "critic",
        scorer,
        ranks,
        config,
        zero[1],
        learning_rate=config.critic_learning_rate,
        weight_decay=config.critic_weight_decay,
        total_steps=updates,
    )
    stops = stop_ids(policy, chat_format)
    return ExperienceMaker(config, actor, critic, reference, reward_model, stops, sources[1].position_limit)
