"""A run's report: one HTML file that needs no network and runs no script."""

import base64
import hashlib
import os
import time
import uuid
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from data_utils.common.output_files import write_atomically
from training.errors import UserError
from training.folders.layout import NEW_RUN, QUOTING, REPORT
from training.folders.ownership import is_a_report
from training.folders.swap import is_under_way
from training.reporting.report import curves, experts, findings
from training.reporting.report.records import TITLES, read_run

_TEMPLATES = Path(__file__).with_name("templates")


def write_report(run: Path, output: Path | None = None) -> Path:
    """Write the report of a stage's folder or of a `train` folder, finished or not. Returns where it is."""
    run = Path(os.path.expanduser(run))
    page = _template().render(run=read_run(run), written=time.strftime("%Y-%m-%d %H:%M %Z"))
    shown = run / NEW_RUN if is_under_way(run) else run  # a run that is being replaced keeps its own report
    target = shown / REPORT if output is None else Path(os.path.expanduser(output))
    if target.is_dir() or (target.exists() and not is_a_report(target)):
        raise UserError(f"The report would replace {target}, which is not a report. Choose another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The run and `d3rlhf report` may write at once, so each has a temporary file of its own.
        write_atomically(target, findings.visible(page).encode(), _quoting_files(run), kind=f"{uuid.uuid4().hex}.tmp")
    except OSError as error:
        raise UserError(f"{target} cannot be written ({error.strerror}). Write the report somewhere else.") from None
    return target


def _quoting_files(run: Path) -> list[Path]:
    """Where the page's text of the data may come from."""
    folders = [run / aside / stage for aside in ("", NEW_RUN) for stage in ("", *TITLES)]
    return [folder / aside / name for folder in folders for aside in ("", NEW_RUN) for name in QUOTING]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "number": findings.number,
        "percent": findings.percent,
        "duration": findings.duration,
        "excerpt": findings.excerpt,
        "thousands": "{:,}".format,
    }
    style = (_TEMPLATES / "report.css").read_text("utf-8")
    environment.globals |= {
        "style": Markup(style),
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        "findings": findings,
        "curves": curves,
        "experts": experts,
    }
    return environment.get_template("report.html")
