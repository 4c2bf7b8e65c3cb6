"""Starting real processes, and reading what a run leaves."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from forks import BIN, Fork
from safetensors.torch import load_file

from training.engine.trained_model import TrainedModel

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = str(Path(__file__).with_name("rank_program.py"))


def flags(**values):
    return [part for name, value in values.items() for part in (f"--{name}", str(value))]


def activated(**environment):
    """The variables of a shell in which the virtual environment is active."""
    variables = {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}
    return variables | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **environment}


@contextmanager
def started(command, cwd, forked=False, **environment):
    """With `forked`, a Python command starts in an instant: forks.py says what it then cannot show."""
    with ExitStack() as stack:
        if forked:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            process = Fork(command, cwd, activated(**environment), folder / "stdout", folder / "stderr")
        else:
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
            process = stack.enter_context(subprocess.Popen(command, cwd=cwd, env=activated(**environment), **options))
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the launcher's ranks too


def run(command, cwd, status=0, timeout=400, forked=False, **environment):
    """Returns stdout and stderr."""
    with started(command, cwd, forked, **environment) as process:
        out, err = process.communicate(timeout=timeout)
    assert process.returncode == status, out[-3000:] + err[-3000:]
    return out, err


def deepspeed(ranks=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return ["deepspeed", "--master_port", str(port), *(["--num_accelerators", str(ranks)] if ranks else [])]


def launch(folder, job, ranks=2, **options):
    """Run rank_program.py under the launcher: in forks, unless `DS_ACCELERATOR` asks for another device."""
    (folder / "job.json").write_text(json.dumps(job))
    return run([*deepspeed(ranks), PROGRAM, "job.json"], folder, forked="DS_ACCELERATOR" not in options, **options)


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def steps(folder):
    return [line for line in metrics(folder) if "loss" in line]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def all_weights(folder):
    """Of every model and adapter that a run has saved."""
    files = sorted(
        path for path in Path(folder).rglob("*model.safetensors") if ".new_run" not in path.relative_to(folder).parts
    )
    assert files
    return {f"{path.relative_to(folder)}/{name}": value for path in files for name, value in load_file(path).items()}


def records(folder):
    """All that a run has logged, less the times."""
    files = sorted(path for path in Path(folder).rglob("*.jsonl") if "checkpoints" not in path.parts)
    return [json.loads(line) | {"seconds": 0} for path in files for line in path.read_text().splitlines()]


def assert_identical(folder, expected):
    assert records(folder) == records(expected)
    torch.testing.assert_close(all_weights(folder), all_weights(expected), atol=0, rtol=0)


def assert_equal_but_for_rounding(folder, expected):
    lines = ([line for line in records(each) if "step" in line and "kind" not in line] for each in (folder, expected))
    for line, expected_line in zip(*lines, strict=True):
        texts = {name: value for name, value in expected_line.items() if isinstance(value, str)}
        figures = {
            name: pytest.approx(value, abs=1e-4, rel=1e-4) for name, value in expected_line.items() - texts.items()
        }
        assert line == texts | figures
    ours, theirs = all_weights(folder), all_weights(expected)
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}
    # Adam scales the rounding noise of a gradient that is truly zero up to a full step, so a few entries may differ.
    for model in {key.rpartition("/")[0] for key in ours}:
        differences = torch.cat([(ours[key] - theirs[key]).abs().flatten() for key in ours if key.startswith(model)])
        assert differences.quantile(0.99) < 1e-5, model


@contextmanager
def recording_gradients(folder):
    """Write the squared norm of the gradient that Adam is given at each step. Its updates would hide a wrong scale."""
    norms, parts, step, model_step = [], [], torch.optim.AdamW.step, TrainedModel.step

    def recording(optimizer, *arguments, **options):
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        parts.extend(float(gradient.square().sum()) for gradient in gradients)
        return step(optimizer, *arguments, **options)

    def finishing(model, *arguments):
        applied = model_step(model, *arguments)
        norms.append(sum(parts))  # ZeRO calls Adam once per parameter group
        parts.clear()
        return applied

    with mock.patch.object(torch.optim.AdamW, "step", recording), mock.patch.object(TrainedModel, "step", finishing):
        yield
    Path(folder, f"gradients{os.environ.get('RANK', 0)}.json").write_text(json.dumps(norms))
