"""Keeps a comparison in the folder of the model's run, and brings that run's reports up to date."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from training.config.evaluation import EvalConfig
from training.config.files import full_path
from training.errors import UserError
from training.evaluation.comparison import RATES
from training.folders import layout
from training.folders.files import write_record
from training.folders.fingerprints import weights_fingerprint
from training.folders.ownership import claim, is_a_report, own_files
from training.folders.saved_runs import saved_run
from training.folders.swap import is_under_way
from training.reporting.report import write_report
from training.reporting.report.records import TITLES, read_comparisons

logger = logging.getLogger(__name__)

_SECONDS_TO_WAIT = 10  # for another `eval`; a run that holds the folder is about to replace the model
_REPLACED_BY = ("model", "baseline", "judge", "data", "best_of")


class RunRecord:
    """Made before the model answers, so that the verdict is of the weights that it had then."""

    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._run = saved_run(config.model_name_or_path)
        self._fingerprint = weights_fingerprint(Path(full_path(config.model_name_or_path)))

    def keep(self, summary: dict[str, Any], answers: Sequence[dict[str, Any]], judge: str, data: list[Path]) -> None:
        """It replaces an earlier one of the same models, judge and data. A folder that refuses it is no error."""
        if not (self._run and self._fingerprint and summary.get("win_rate") is not None):
            return
        folder = self._run.folder
        places = (Path(model, part) for model in ("", *layout.PPO_MODELS) for part in ("", layout.ADAPTER))
        model = full_path(self._config.model_name_or_path)
        place = next(each for each in places if full_path(folder / each) == model)
        try:
            _add(folder, {"model": str(place), **self._comparison(summary, answers, judge)}, data)
            is_a_stage = folder.name in TITLES and is_a_report(folder.parent / layout.REPORT)
            for run in (folder, folder.parent) if is_a_stage else (folder,):
                if not is_under_way(run):
                    logger.info("The report shows it: %s", write_report(run))
        except (OSError, UserError) as error:
            logger.info("The run's report does not show this comparison: %s", error)

    def _comparison(self, summary: dict[str, Any], answers: Sequence[dict[str, Any]], judge: str) -> dict[str, Any]:
        config = self._config
        own = summary.get("own_reward")
        shown = (answers[at] for at in summary["examples"])
        return {
            "fingerprint": self._fingerprint,
            "baseline": _in_full(summary["baseline"]["name"]),
            "judge": _in_full(judge),
            "data": list(map(_in_full, config.data_path)),
            "best_of": config.best_of,
            **{name: summary["judge"].get(name) for name in ("independent", "model_labelled", "order_agreement")},
            **{name: summary[name] for name in ("prompts", "notes", *RATES)},
            "own_reward": {name: own[name] for name in RATES} if own and own["win_rate"] is not None else None,
            "examples": [
                {"prompt": each["prompt"], "before": each["baseline"]["text"], "after": each["model"]["text"]}
                for each in shown
            ],
        }


def _add(folder: Path, comparison: dict[str, Any], data: list[Path]) -> None:
    path = folder / layout.COMPARISONS
    with FileLock(folder / layout.LOCK, timeout=_SECONDS_TO_WAIT):
        own = own_files(folder)
        if layout.SUMMARY not in own:
            raise UserError(f"{folder} holds no finished run of ours.")
        if path.name not in own and os.path.lexists(path):
            raise UserError(f"{path} is not the run's.")
        earlier = read_comparisons(folder)
        others = [each for each in earlier if any(each[key] != comparison[key] for key in _REPLACED_BY)]
        claim(folder, [path.name])
        # The earlier comparisons may quote other data.
        write_record(path, {"comparisons": [*others, comparison]}, quoted=[*data, path])


def _in_full(name: str) -> str:
    """A path as it is from any folder; other names as they are."""
    return full_path(name) if os.path.exists(os.path.expanduser(name)) else name  # noqa: PTH110 (it may be no path)
