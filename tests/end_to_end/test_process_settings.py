"""The library leaves its caller's process as it found it. The command does not have to."""

import json
import sys

import pytest
from runs import run

# In a new process, since an earlier test may have changed a setting already. What other libraries do on import is
# their own matter, so they come first.
PROGRAM = """
import json, logging, os, signal, sys, warnings
import datasets, deepspeed, numba, peft, pyarrow, torch, transformers, transformers.models.qwen2.modeling_qwen2
import torch._dynamo
from data_utils.common import allocator

tunings = []
allocator.tune_allocator = tunings.append

def settings():
    loggers = [logging.getLogger(name) for name in ("", "training", "data_utils", "d3", "DeepSpeed", "transformers")]
    return {
        "allocator": len(tunings),
        "environment": dict(os.environ),
        "threads": [torch.get_num_threads(), pyarrow.cpu_count()],
        "back ends": [torch.backends.mkldnn.enabled, torch.backends.cuda.cudnn_sdp_enabled()],
        "logging": [(each.level, each.disabled, each.propagate, *each.handlers, *each.filters) for each in loggers],
        "warnings": [each for each in warnings.filters if each[1:4] == (None, Warning, None)],
        "progress bars": [transformers.logging.is_progress_bar_enabled(), datasets.is_progress_bar_enabled()],
        "hooks": [sys.excepthook, *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))],
    }

def changes():
    return [name for name, value in settings().items() if value != before[name]]

before = settings()
import d3, training
from data_utils.dedup import DedupConfig, deduplicate

given = json.loads(sys.argv[1])
deduplicate(DedupConfig(inputs=given["data_path"], output="kept.jsonl"))
training.run_pipeline(training.TrainConfig(**given, zero_stage=3, data_order="d3", max_steps=2, output_dir="library"))
by_library = changes()
from training.cli import main
flags = ["--model_name_or_path", given["model_name_or_path"], "--data_path", *given["data_path"], "--max_steps", "1"]
assert main(["sft", *flags]) == 0
print(json.dumps([by_library, changes()]))
"""


@pytest.mark.slow
@pytest.mark.slow
def test_only_the_command_changes_process_wide_settings(stage_settings, tmp_path):
    given = {name: value for name, value in stage_settings("train").items() if name != "stage"}
    out, _ = run([sys.executable, "-c", PROGRAM, json.dumps(given)], tmp_path)
    by_library, by_command = json.loads(out.splitlines()[-1])
    assert by_library == []
    assert {"allocator", "logging", "warnings", "hooks"} <= set(by_command)
