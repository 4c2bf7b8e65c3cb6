"""The tables of `make bench-real`, from whatever has finished."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from training.folders.layout import LAST

Record = dict[str, Any]

BEST_OF = 4
PLACE = re.compile(r"(?<=<!-- `make bench-real` writes from here -->\n).*?(?=<!-- to there -->)", re.DOTALL)
_METHODS = {"ppo": "PPO", "dpo": "DPO", "best_of_n": f"Best of {BEST_OF}"}
# Each is one change from PPO's defaults, by the name of its run.
VARIANTS = {
    "lam": "--lam 0.95",
    "warm_up": "--critic_warmup_steps 4",
    "pool": "--generation_batches 4",
    "penalty": "--missing_eos_penalty 1",
    "low_kl": "--kl_coef 0.02",
    "high_kl": "--kl_coef 0.1",
}
_METHODS |= {name: f"PPO with `{flags}`" for name, flags in VARIANTS.items()}
_REWARD_MODELS = {"reward": "", "reward_without_negatives": ", no negatives"}
_EXAMPLES = 3
_SHOWN_CHARACTERS = 300


def read(path: Path) -> Record:
    """Empty if that part has not run."""
    return json.loads(path.read_text()) if path.exists() else {}


def page(model: str, seeds: Sequence[Path]) -> str:
    """`seeds` are their folders."""
    audits = {
        f"Seed {number}{note}": audit
        for name, note in _REWARD_MODELS.items()
        for number, folder in enumerate(seeds)
        if (audit := read(folder / name / "audit.json"))
    }
    verdicts = {
        f"{title}, seed {number}": verdict
        for name, title in _METHODS.items()
        for number, folder in enumerate(seeds)
        if (verdict := read(folder / f"{name}.json"))
    }
    parts = [_sizes(model, seeds[0])]
    parts += [_table(_reward_rows(audits))] if audits else []
    parts += [_table(_verdict_rows(verdicts))] if verdicts else []
    if first := read(seeds[0] / "ppo.json"):
        parts += [f"Answers of {_marked('seed 0', first)}, picked at random:", _table(_example_rows(first["answers"]))]
    return "\n\n".join(parts)


def _sizes(model: str, folder: Path) -> str:
    units = {"sft": "answers for SFT", "reward": "pairs for the reward model", "ppo": "prompts for PPO"}
    summaries = {unit: summary for stage, unit in units.items() if (summary := read(folder / stage / "summary.json"))}
    rows = ", ".join(f"{summary['data']['train']:,} {unit}" for unit, summary in summaries.items())
    return f"{model}. Seed 0 has {rows or 'not begun'}."


def _reward_rows(audits: dict[str, Record]) -> Iterator[list[str]]:
    first = next(iter(audits.values()))
    yield [f"Reward model, on {first['pairs']:,} pairs", *audits]
    yield ["Accuracy", *(_share(audit, "accuracy") for audit in audits.values())]
    yield ["balanced for length", *(_share(audit, "balanced_accuracy") for audit in audits.values())]
    yield ["that of the longer answer", *(f"{audit['longer_answer_accuracy']:.1%}" for audit in audits.values())]
    probes = [{probe["name"]: probe for probe in audit["probes"]} for audit in audits.values()]
    for name, probe in probes[0].items():
        kind = "" if probe["is_trained_kind"] else " (no such negative)"
        yield [f"Rejected above `{name}`{kind}", *(f"{1 - own[name]['beats_rejected']:.0%}" for own in probes)]


def _verdict_rows(verdicts: dict[str, Record]) -> Iterator[list[str]]:
    yield [
        "Against SFT",
        "Prompts",
        "Judge",
        "**at equal length**",
        "Own reward, at equal length",
        "Tokens (SFT)",
        "KL",
    ]
    for name, found in verdicts.items():
        controlled = "length_controlled_win_rate"
        lengths = (found[side]["answer_length"] for side in ("model", "baseline"))
        yield [
            _marked(name, found),
            str(found["prompts"]),
            _share(found, "win_rate"),
            _share(found, controlled),
            _share(found["own_reward"], controlled),
            "{:.0f} ({:.0f})".format(*lengths),
            "" if found.get("kl") is None else f"{found['kl']:.1f}",
        ]


def _marked(name: str, verdict: Record) -> str:
    return f"{name}, not handed back" if Path(verdict["model"]["name"]).name == LAST else name


def _example_rows(answers: Sequence[Record]) -> Iterator[list[str]]:
    yield ["The prompt's end", "SFT", "PPO", "The judge prefers"]
    for entry in random.Random(0).sample(list(answers), min(_EXAMPLES, len(answers))):
        margin = entry["judge"]["margin"]
        texts = [entry[side]["text"] for side in ("baseline", "model")]
        shown = [text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS) for text in texts]
        prompt = entry["prompt"].removesuffix("Assistant:").rpartition("Human:")[2][-_SHOWN_CHARACTERS:]
        yield [*map(_as_text, [prompt, *shown]), "PPO" if margin > 0 else "SFT" if margin < 0 else "neither"]


def _as_text(text: str) -> str:
    """On one line, and with nothing that Markdown would act on."""
    return re.sub(r"[\\`*_<>\[\]|&~$]", r"\\\g<0>", " ".join("".join(filter(_is_shown, text)).split()))


def _is_shown(character: str) -> bool:
    return character.isprintable() or character.isspace()


def _share(record: Record, name: str) -> str:
    if record[name] is None:
        return ""
    low, high = (100 * end for end in record[f"{name}_interval"])
    return f"{record[name]:.1%} ({low:.1f} to {high:.1f})"


def _table(rows: Iterator[list[str]]) -> str:
    header = next(rows)
    return "\n".join(
        [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(row)} |" for row in rows)]
    )
