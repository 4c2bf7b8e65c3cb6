"""Run by the launcher: many runs in one launch, because each launch costs seconds."""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

from runs import recording_gradients
from troubles import start

from data_utils.sources.local import FileSource
from training import TrainConfig, run_pipeline
from training.cli import main
from training.cli.process import set_up_process
from training.engine import runtime
from training.engine.runtime import load_deepspeed
from training.launcher import place
from training.models import heads

job = json.loads(Path(sys.argv[-1]).read_text())
fingerprint = FileSource.fingerprint

if job.get("console"):
    set_up_process(sys.stdout, verbose=False)
if "logits_per_chunk" in job:
    heads.LOGITS_PER_CHUNK = job["logits_per_chunk"]
if "collective_timeout" in job:
    load_deepspeed().constants.default_pg_timeout = timedelta(seconds=job["collective_timeout"])
if "patience" in job:
    runtime._PATIENCE_OF_TIMEOUT = job["patience"] / load_deepspeed().constants.default_pg_timeout.total_seconds()
if place().rank == 1 and "trouble" in job:
    if job["trouble"] == "slow":
        delays = iter([job["seconds"]])
        FileSource.fingerprint = lambda source: time.sleep(next(delays, 0)) or fingerprint(source)
    else:
        job["command"] += ["--data_path", "only-on-the-other-node.jsonl"]
if "command" in job:
    sys.exit(main(job["command"]))
for settings in job.get("runs", ()):
    start(**settings)
for settings in job.get("recorded_runs", ()):
    with recording_gradients(settings["output_dir"]):
        start(**settings)
for settings in job.get("pipelines", ()):
    with recording_gradients(settings["output_dir"]):
        run_pipeline(TrainConfig(**settings))
