"""The built-in example: synthetic support tickets whose preference a plain rule can check.

An answer earns a point each for greeting the customer by name, apologising and offering a remedy. The chosen
answer of a pair only has more points than the rejected one, so imitating it falls well short of all three.
"""

import itertools
import random
import re

from data_utils.sources.registry import PromptRawDataset, register_dataset

RULE = "greets the customer by name, apologises and offers a remedy"
_PAIRS = 1400

_NAMES = (
    "Anna", "Ben", "Carlos", "Dana", "Elena", "Frank", "Grace", "Henry", "Ian", "Julia", "Kim", "Leo",
    "Maria", "Nina", "Omar", "Paul", "Rosa", "Sam", "Tom", "Victor",
)  # fmt: skip
_ITEMS = (
    "kettle", "laptop", "camera", "printer", "watch", "phone", "lamp", "radio", "oven", "router", "tablet",
    "speaker", "fan", "drill", "monitor", "keyboard",
)  # fmt: skip
_FAULTS = (
    "arrived broken", "stopped working", "will not start", "makes a loud noise", "keeps turning off",
    "gets very hot", "came with a crack", "is missing a part", "smells of smoke", "never arrived",
)  # fmt: skip
# For each part of an answer: the wordings that earn its point, and those that do not.
_PARTS = (
    (("Hello {name}.", "Hi {name}.", "Dear {name}."), ("Hello.", "Hi there.", "Dear customer.")),
    (
        ("Sorry about your {item}.", "We apologize for the {item}.", "We are sorry about the {item}."),
        ("We read about your {item}.", "That happens with a {item}.", "You wrote about the {item}."),
    ),
    (
        ("We will replace it.", "You will get a refund.", "We will repair it for free."),
        ("Please read the manual.", "There is nothing to do.", "Try again next week."),
    ),
)


def follows_rule(prompt: str, answer: str) -> bool:
    """Whether an answer earns all three points."""
    name = next(word for word in re.findall(r"\w+", prompt) if word in _NAMES)
    checks = (rf"\b{name}\b", r"(?i)\b(sorry|apologize)\b", r"(?i)\b(replace|refund|repair)\b")
    return all(re.search(check, answer) for check in checks)


def unseen_prompts() -> list[str]:
    """Tickets that are in no phase of the example, neither in training nor in evaluation."""
    return [_prompt(*ticket) for ticket in _tickets()[_PAIRS:]]


@register_dataset("example")
class SyntheticTickets(PromptRawDataset):
    """The same pairs on every machine, whatever the seed."""

    def get_train_data(self) -> list[dict[str, str]]:
        generator = random.Random(1)
        return [_pair(generator, *ticket) for ticket in _tickets()[:_PAIRS]]


def _tickets() -> list[tuple[str, str, str]]:
    tickets = list(itertools.product(_NAMES, _ITEMS, _FAULTS))
    random.Random(0).shuffle(tickets)
    return tickets


def _prompt(name: str, item: str, fault: str) -> str:
    return f"I am {name}. My {item} {fault}."


def _pair(generator: random.Random, name: str, item: str, fault: str) -> dict[str, str]:
    def write(points: list[bool]) -> str:
        parts = (generator.choice(good if point else bad) for point, (good, bad) in zip(points, _PARTS, strict=True))
        return " ".join(parts).format(name=name, item=item)

    while True:
        worse, better = sorted(([generator.random() < 0.5 for _ in _PARTS] for _ in range(2)), key=sum)
        if sum(better) > sum(worse):
            return {"prompt": _prompt(name, item, fault), "chosen": write(better), "rejected": write(worse)}
