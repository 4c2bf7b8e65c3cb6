"""Starting real processes, and reading what a run leaves."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from training.engine.trained_model import TrainedModel

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent


def flags(**values):
    return [part for name, value in values.items() for part in (f"--{name}", str(value))]


def run(command, cwd, status=0, **environment):
    """Run as from an activated environment; return stdout and stderr."""
    variables = {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}
    variables |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=variables, text=True, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the launcher's ranks too
            raise
    assert process.returncode == status, out[-3000:] + err[-3000:]
    return out, err


def deepspeed(ranks=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return ["deepspeed", "--master_port", str(port), *(["--num_accelerators", str(ranks)] if ranks else [])]


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def steps(folder):
    return [line for line in metrics(folder) if "loss" in line]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


@contextmanager
def recording_gradients(folder):
    """Write the squared norm of the gradient that Adam is given at each step. Its updates would hide a wrong scale."""
    norms, parts, step, model_step = [], [], torch.optim.AdamW.step, TrainedModel.step

    def recording(optimizer, *arguments, **options):
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        parts.extend(float(gradient.square().sum()) for gradient in gradients)
        return step(optimizer, *arguments, **options)

    def finishing(model):
        model_step(model)
        norms.append(sum(parts))  # ZeRO calls Adam once per parameter group
        parts.clear()

    with mock.patch.object(torch.optim.AdamW, "step", recording), mock.patch.object(TrainedModel, "step", finishing):
        yield
    Path(folder, f"gradients{os.environ.get('RANK', 0)}.json").write_text(json.dumps(norms))
