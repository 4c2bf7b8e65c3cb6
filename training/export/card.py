"""The model card: Markdown under the Hub's front matter. Every name that a user chose stands in a code span."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from data_utils.errors import safe_line
from training.export.lineage import Lineage, Stage

_GENERIC_CLASSIFIER = """Transformers has no sequence classifier for this family, so make one:

```python
from transformers import MODEL_MAPPING, AutoConfig
from transformers.modeling_layers import GenericForSequenceClassification

config = AutoConfig.from_pretrained("PATH")
base = MODEL_MAPPING[type(config)]

class Classifier(GenericForSequenceClassification, base.__base__):
    config_class = type(config)
    base_model_prefix = base.base_model_prefix

model = Classifier.from_pretrained("PATH")
```"""


@dataclass
class Card:
    name: str
    lineage: Lineage
    precision: str
    stop_tokens: list[str]  # none for a reward model
    score_offset: float | None = None  # of a reward model
    logit_scale: float = 1.0
    has_auto_class: bool = True  # false for a reward model of a family that has no classifier in Transformers
    gguf_file: str | None = None

    @property
    def datasets(self) -> list[str]:
        """Those of the Hub."""
        return list(dict.fromkeys(name for stage in self.lineage.stages for name in stage.hub_datasets))

    @property
    def tags(self) -> list[str]:
        kinds = {"gguf": self.gguf_file, "reward-model": self.score_offset is not None}
        return ["d3-rlhf", *(tag for tag, applies in kinds.items() if applies)]

    def markdown(self) -> str:
        front_matter = yaml.safe_dump(self._metadata(), sort_keys=False)
        return f"---\n{front_matter}---\n\n{self.body()}"

    def body(self) -> str:
        blocks = [f"# {_code(self.name)}", *self._origin(), "## Use", *self._usage()]
        for number, stage in enumerate(self.lineage.stages, start=1):
            blocks += [f"## Stage {number}: {_words(stage.title)}", *_stage_blocks(stage)]
        return "\n\n".join(blocks) + "\n"

    def _metadata(self) -> dict[str, Any]:
        metadata = {
            "library_name": "gguf" if self.gguf_file else "transformers",
            "pipeline_tag": "text-generation" if self.score_offset is None else "text-classification",
            "base_model": self.lineage.base if self.lineage.base_is_on_hub else None,
            "datasets": self.datasets,
            "tags": self.tags,
        }
        return {key: value for key, value in metadata.items() if value}

    def _origin(self) -> Iterator[str]:
        kind = "language model" if self.score_offset is None else "reward model"
        made = "trained with d3-rlhf, in the stages below, from" if self.lineage.stages else "exported by d3-rlhf from"
        text = f"A {kind} in {self.precision}, {made} {_code(self.lineage.base)}."
        yield f"{text} {_words(self.lineage.gap)}, so its own stages are not known." if self.lineage.gap else text

    def _usage(self) -> Iterator[str]:
        if self.score_offset is not None:
            yield "Load it with `AutoModelForSequenceClassification`." if self.has_auto_class else _GENERIC_CLASSIFIER
            if self.score_offset:
                yield (
                    "Give it a dialogue in its chat template, with no space after the last stop token. The score is "
                    f'its logit less {self.score_offset:.6g}, which is stored as `config.d3rlhf["score_offset"]`.'
                )
            if self.logit_scale != 1:
                yield f"The difference of two scores, times {self.logit_scale:.6g}, is the log-odds of the preference."
            return
        stops = " or ".join(map(_code, self.stop_tokens))
        yield f"The chat template is stored with the model. An answer ends with {stops}."
        if self.gguf_file:
            yield f"Serve {_code(self.gguf_file)} with llama.cpp: `llama-server --jinja --model FILE`."
        else:
            yield (
                "```python\nfrom transformers import pipeline\n\n"
                'chat = [{"role": "user", "content": "Hello"}]\n'
                'print(pipeline("text-generation", "PATH")(chat)[0]["generated_text"][-1])\n```'
            )


def _stage_blocks(stage: Stage) -> Iterator[str]:
    facts = [f"Data: {_code(name)}, {_words(rows)} training rows" for name, rows in stage.data.items()]
    facts += [f"Reward: {_code(reward)}" for reward in stage.rewards]
    if stage.steps is not None:
        facts.append(f"Steps: {_words(stage.steps)}")
    for name, (before, after) in stage.results.items():
        facts.append(f"Held-out {_code(name.removeprefix('eval_'))}: {before:.4g} before, {after:.4g} after")
    if facts:
        yield "\n".join(f"- {fact}" for fact in facts)
    if stage.settings:
        yield "Settings:"
        yield "\n".join(f"    {safe_line(f'{name}: {value}')}" for name, value in stage.settings.items())


def _code(text: str) -> str:
    """Its fence is longer than any run of backticks within, so nothing in it is taken for markup."""
    line = safe_line(text)
    longest = max(map(len, re.findall("`+", line)), default=0)
    fence = "`" * (longest + 1)
    return f"{fence} {line} {fence}" if longest else f"{fence}{line}{fence}"


def _words(value: object) -> str:
    """Our own wording, though read from a folder that anyone may have written."""
    return re.sub(r"[^\w ,'-]", "", str(value))
