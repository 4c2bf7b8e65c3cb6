"""GRPO's reward on both sides. It costs next to nothing, so the row times the trainers."""


def distinct_words(completions: list[str], **_: object) -> list[float]:
    return [float(len(set(completion.split()))) for completion in completions]
