"""The data sets that DeepSpeed-Chat knows by name, as column mappings."""

import re
from collections.abc import Callable
from typing import NamedTuple

from data_utils.examples.columns import Values


class NamedDataset(NamedTuple):
    """A data set of the Hub that needs no flags."""

    columns: str  # as --data_columns takes them
    eval_split: str | None = None  # without one, --eval_fraction of train is held out
    tidy: Callable[[Values], Values] | None = None  # mends a row's cells before they are read
    hub_name: str | None = None  # where it differs from ours
    config: str | None = None


def _edit(values: Values, roles: str, edit: Callable[[str], str]) -> Values:
    return values | {role: edit(values[role]) for role in roles.split() if isinstance(values[role], str)}


def _cue_in_answers(values: Values) -> Values:
    values = _edit(values, "prompt", lambda text: text + "Assistant:")
    return _edit(values, "chosen rejected", lambda text: text.rpartition("Assistant:")[2])


def _without_citations(values: Values) -> Values:
    return _edit(values, "answer_a answer_b", lambda text: re.sub(r" ?(\([^()]*\)|\[[^\[\]]*])", "", text))


def _label_names_the_winner(values: Values) -> Values:
    return values | {"score_a": int(values["score_a"] == 1), "score_b": int(values["score_b"] != 1)}


def _vicuna_markers(values: Values) -> Values:
    markers = {"USER": "\n\nHuman:", "ASSISTANT": "\n\nAssistant:"}
    values = _edit(values, "chosen", lambda text: " " + text)
    pattern = r"(?:</s>)?\s*\b(USER|ASSISTANT):"
    return _edit(values, "prompt", lambda text: re.sub(pattern, lambda found: markers[found[1]], text))


_PAIRS = "prompt=prompt chosen=chosen rejected=rejected"
_MIRACL = "prompt=query chosen=positive_passages.0.text rejected=negative_passages.0.text"
NAMED_DATASETS = {
    "Dahoas/rm-static": NamedDataset(_PAIRS, "test"),
    "Dahoas/full-hh-rlhf": NamedDataset(_PAIRS, "test"),
    "Dahoas/synthetic-instruct-gptj-pairwise": NamedDataset(_PAIRS),
    "yitingxie/rlhf-reward-datasets": NamedDataset(_PAIRS, "test", _cue_in_answers),
    "openai/webgpt_comparisons": NamedDataset(
        "prompt=question.full_text answer_a=answer_0 answer_b=answer_1 score_a=score_0 score_b=score_1",
        tidy=_without_citations,
    ),
    "stanfordnlp/SHP": NamedDataset(
        "prompt=history answer_a=human_ref_A answer_b=human_ref_B score_a=labels score_b=labels",
        "validation",
        _label_names_the_winner,
    ),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": NamedDataset("prompt=prompt chosen=label", "test", _vicuna_markers),
    "wangrui6/Zhihu-KOL": NamedDataset("prompt=INSTRUCTION chosen=RESPONSE"),
    "Cohere/miracl-zh-queries-22-12": NamedDataset(_MIRACL, "dev"),
    "Cohere/miracl-ja-queries-22-12": NamedDataset(_MIRACL, "dev"),
    "Hello-SimpleAI/HC3-Chinese": NamedDataset("prompt=question chosen=human_answers.0", config="all"),
    "mkqa-Chinese": NamedDataset("prompt=queries.zh_cn chosen=answers.zh_cn.0.text", hub_name="apple/mkqa"),
    "mkqa-Japanese": NamedDataset("prompt=queries.ja chosen=answers.ja.0.text", hub_name="apple/mkqa"),
    "lmqg/qg_jaquad": NamedDataset("prompt=question chosen=sentence", "validation"),
    "lmqg/qag_jaquad": NamedDataset("prompt=questions.0 chosen=paragraph", "validation"),
}
