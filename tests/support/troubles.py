"""Runs a stage with something going wrong at a chosen moment, in a test's own process or under the launcher."""

import itertools
import json
import os
import resource
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from runs import recording_gradients  # noqa: F401, as a trouble

import training
from training.checkpoint import shared_folder, store
from training.checkpoint.checkpointer import Checkpointer
from training.engine import host_memory, placement
from training.engine.ema import MovingAverage
from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed
from training.engine.trained_model import TrainedModel
from training.errors import Interrupted, UserError
from training.folders.run_folder import RunFolder
from training.objectives.language import SFTObjective
from training.objectives.policy import PolicyObjective, ValueObjective
from training.rollout.experience import ExperienceMaker
from training.trainer import stage_run
from training.trainer.memory import budget
from training.trainer.rl.learner import PPOLearner

STAGES = {"sft": "SFTConfig", "reward": "RewardConfig", "ppo": "PPOConfig", "dpo": "DPOConfig", "train": "TrainConfig"}
STAGES["grpo"] = "GRPOConfig"
STAGES["kto"] = "KTOConfig"
MOMENTS = {
    "pause": (Checkpointer, "reached"),
    "sample": (ExperienceMaker, "_sample"),
    "log": (RunFolder, "log"),
    "write": (torch, "save"),
    "publish": (store.CheckpointStore, "_publish"),
    "prune": (store.CheckpointStore, "_remove"),
    "finish": (RunFolder, "finish"),
}


def start(stage, troubles=None, may_stop=False, **settings):
    """With `may_stop`, what stopped the run is written to `<output_dir>.stopped<rank>` and not raised."""
    with ExitStack() as stack:
        for name, arguments in (troubles or {}).items():
            stack.enter_context(globals()[name](settings["output_dir"], *arguments))
        run_stage = getattr(training, "run_pipeline" if stage == "train" else f"run_{stage}")
        try:
            return run_stage(getattr(training, STAGES[stage])(**settings))
        except (Interrupted, UserError) as error:
            if not may_stop:
                raise
            Path(f"{settings['output_dir']}.stopped{os.environ.get('RANK', 0)}").write_text(str(error))


def _on_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def _before(moment, count, action, on_any_rank=False):
    owner, name = MOMENTS[moment]
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments, **options):
        if next(calls) == count and (on_any_rank or _on_last_rank()):
            action()
        return original(*arguments, **options)

    return mock.patch.object(owner, name, wrapped)


def signalled(_, name, moment, count):
    return _before(moment, count, lambda: os.kill(os.getpid(), getattr(signal, name)))


def hanging(_, moment, count):
    return _before(moment, count, lambda: time.sleep(600), on_any_rank=moment == "publish")  # only rank 0 gets there


@contextmanager
def recording_norms(folder):
    """Writes the norm that each step's gradient is clipped by, and the bytes of weights and optimizer state held."""
    seen = {"norms": []}
    step, total = TrainedModel.step, Ranks.total_over_parts

    def summing(ranks, own):
        seen["norms"].append((squared := total(ranks, own)) ** 0.5)
        return squared

    def stepping(model, *arguments):
        applied = step(model, *arguments)
        if model.config.stage:
            seen["norms"].append(float(model.engine.optimizer._global_grad_norm))
        seen["held"] = held_bytes(model)
        return applied

    with mock.patch.object(Ranks, "total_over_parts", summing), mock.patch.object(TrainedModel, "step", stepping):
        yield
    Path(f"{folder}.norms{os.environ.get('RANK', 0)}").write_text(json.dumps(seen))


def held_bytes(trained):
    moments = [value for state in trained.engine.basic_optimizer.state.values() for value in state.values()]
    storages = (each.untyped_storage() for each in (*trained.model.parameters(), *moments))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def crash(_, moment, count):
    """An end with no checkpoint, that leaves the process alive."""
    return _before(moment, count, mock.Mock(side_effect=KeyboardInterrupt))


@contextmanager
def slow(_, minutes):
    """On the last rank, the checkpointer's clock moves on by so much from each point where it can save to the next."""
    reached, points = Checkpointer.reached, []

    def clock():
        return time.monotonic() + 60 * minutes * len(points)

    def later(checkpointer, *place):
        if place != (0,) and _on_last_rank():
            points.append(place)
        reached(checkpointer, *place)

    with (
        mock.patch.object(Checkpointer, "reached", later),
        mock.patch("training.checkpoint.checkpointer.time", SimpleNamespace(monotonic=clock)),
    ):
        yield


def without_masters(_):
    """A model is saved with the weights that its forward pass has."""
    return mock.patch.object(TrainedModel, "master", return_value=None)


def impatient(_):
    return mock.patch.object(shared_folder, "_SECONDS_FOR_A_FILE_TO_SHOW", 1)


@contextmanager
def disk_fills(_, moment, count):
    """From then on no file grows beyond 20 kB, so the kernel itself fails the writes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with _before(moment, count, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def not_finite(_, objective, what, passes):
    """`what` is "loss" or "gradient"; `passes` counts the training passes from 1."""
    owner = {"sft": SFTObjective, "actor": PolicyObjective, "critic": ValueObjective}[objective]
    original, calls = owner.sums, itertools.count(1)

    def sums(*arguments):
        found = original(*arguments)
        if found["loss"].requires_grad and next(calls) in passes and _on_last_rank():
            if what == "loss":
                found["loss"] = found["loss"] + torch.inf  # its gradient stays finite
            else:
                found["loss"].register_hook(lambda gradient: gradient * torch.inf)
        return found

    return mock.patch.object(owner, "sums", sums)


def no_room(_):
    return mock.patch.object(budget, "capacity", return_value=1)


@contextmanager
def no_host_memory(folder):
    """Writes for each weight that is saved whether it lies in a file."""
    save = stage_run.save_model

    def saving(model, *arguments):
        in_file = {name: bool(each.untyped_storage().filename) for name, each in model.named_parameters()}
        Path(f"{folder}.in_file").write_text(json.dumps(in_file))
        save(model, *arguments)

    with (
        mock.patch.object(host_memory, "free_host_memory", return_value=0),
        mock.patch.object(stage_run, "save_model", saving),
    ):
        yield


def fp16_on_any_cpu(_):
    """PyTorch emulates it where DeepSpeed finds no instructions."""
    return mock.patch.object(type(load_deepspeed().get_accelerator()), "is_fp16_supported", return_value=True)


@contextmanager
def watching_weights(folder):
    """Records each model's share of its weights just after loading, and how often rollouts gather weights."""
    seen = {"loaded": [], "gathers": 0}
    checked, gathered = placement.Placement._checked, load_deepspeed().zero.GatheredParameters.__enter__

    def checking(self, model, *arguments, **options):
        held = sum(getattr(each, "ds_tensor", each).numel() for each in model.parameters())
        seen["loaded"].append(held / sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters()))
        return checked(self, model, *arguments, **options)

    def gathering(self):
        seen["gathers"] += self.enabled
        return gathered(self)

    def counting(method):
        def counted(*arguments, **options):
            with mock.patch.object(load_deepspeed().zero.GatheredParameters, "__enter__", gathering):
                return method(*arguments, **options)

        return counted

    with (
        mock.patch.object(placement.Placement, "_checked", checking),
        mock.patch.object(ExperienceMaker, "collect", counting(ExperienceMaker.collect)),
        mock.patch.object(PPOLearner, "_set_values", counting(PPOLearner._set_values)),
    ):
        yield
    Path(f"{folder}.weights.json").write_text(json.dumps(seen))


@contextmanager
def recording_the_actor(folder):
    """Saves the actor's whole weights as they are at the start and at each update of its average."""
    history, create, update = [], MovingAverage.__init__, MovingAverage.update

    trained = []

    def record():
        if (model := trained[0].weights.on_host()) is not None:
            history.append({name: value.clone() for name, value in model.transformer.named_parameters()})

    def created(average, actor, decay):
        create(average, actor, decay)
        trained.append(actor)
        record()

    with (
        mock.patch.object(MovingAverage, "__init__", created),
        mock.patch.object(MovingAverage, "update", lambda self: update(self) or record()),
    ):
        yield
    if history:
        torch.save(history, f"{folder}.history")
