"""Judges a run on the built-in example by its plain rule, which no stage has seen."""

import logging
from statistics import fmean
from typing import Any

import torch

from data_utils.examples.conversation import Example, Turn
from data_utils.sources.synthetic import RULE, follows_rule, unseen_prompts
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.prompts import PromptRenderer
from training.config.commands import PPOConfig
from training.engine.precision import choose_dtype
from training.engine.ranks import Ranks
from training.models.loading import ModelSource
from training.models.saving import stop_ids
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

logger = logging.getLogger(__name__)

_JUDGED_PROMPTS = 200
_SHOWN_PROMPTS = 4
_BATCH_SIZE = 64


def judge_example(config: PPOConfig, ranks: Ranks) -> dict[str, Any]:
    """The share of sampled answers to unseen prompts that follow the rule, before and after PPO."""
    prompts = unseen_prompts()[: min(_JUDGED_PROMPTS, config.max_eval_rows or _JUDGED_PROMPTS)]
    folders = {"SFT": config.actor_model_name_or_path, "PPO": f"{config.output_dir}/actor"}
    answers = {name: _answers(folder, prompts, config, ranks) for name, folder in folders.items()}
    rates = {name: fmean(map(follows_rule, prompts, texts)) for name, texts in answers.items()}
    logger.info("\nThe rule: a good answer %s.", RULE)
    for row, prompt in enumerate(prompts[:_SHOWN_PROMPTS]):
        logger.info("  %s", prompt)
        for name, texts in answers.items():
            logger.info("    %s %s %r", name, "pass" if follows_rule(prompt, texts[row]) else "FAIL", texts[row])
    logger.info(f"On {len(prompts)} unseen prompts the rule passes SFT {rates['SFT']:.1%}, PPO {rates['PPO']:.1%}.")
    return {"prompts": len(prompts), "sft_pass_rate": rates["SFT"], "ppo_pass_rate": rates["PPO"]}


def _answers(folder: str, prompts: list[str], config: PPOConfig, ranks: Ranks) -> list[str]:
    source = ModelSource(folder, "--output_dir", in_4bit=config.load_in_4bit)
    chat_format = source.chat_format()
    render = PromptRenderer(chat_format)
    encoded = Encoder(chat_format).ids([render(Example((Turn("user", prompt),))).text for prompt in prompts])
    requests = [Request(torch.tensor(ids), (config.seed, row)) for row, ids in enumerate(encoded)]
    longest = max(len(request.prompt) for request in requests) + config.answer_limit
    model = source.language_model(choose_dtype(config.dtype, ranks.device), ranks.device, longest)
    sampling = Sampling(config.answer_limit, stop_ids(model, chat_format), config.temperature)
    completions = Decoder(model).generate(requests, sampling, _BATCH_SIZE)
    return [source.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens, *_ in completions]
