"""What every stage does around its training: it joins the ranks, resumes, places its models and saves them."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from data_utils.common.allocator import release_freed_memory
from data_utils.tokenization.chat_format import ChatFormat
from training.checkpoint.checkpointer import Checkpointer
from training.checkpoint.identity import (
    Batches,
    Identity,
    find_start,
    identity_of,
    log_start,
    lora_revision,
)
from training.checkpoint.shared_folder import check_shared, sharing_probe
from training.checkpoint.store import CheckpointStore
from training.config.run import RunSettings
from training.engine.ds_config import EngineConfig
from training.engine.placement import Placement
from training.engine.precision import DTYPE_NAMES, agree_on_dtype, choose_dtype
from training.engine.ranks import Ranks
from training.engine.runtime import start_ranks
from training.engine.tensor_parallel import check_splittable
from training.engine.trained_model import TrainedModel
from training.engine.weights import Finer, Weights
from training.errors import RewardError, SaveError, ServerError, UserError, first_line, see
from training.folders.files import read_record
from training.folders.layout import ADAPTER, CHECKPOINTS, DATA, JOURNAL, TIMES, WARNINGS
from training.folders.run_folder import RunFolder
from training.models.fast.backends import without_kernels_per_shape
from training.models.loading import ModelSource
from training.models.lora.layers import take_lora
from training.models.lora.peft_files import write_update
from training.models.passes import tokens_per_pass
from training.models.saving import save_beside_adapter, save_model
from training.models.seen_prompts import SeenPrompts
from training.models.shards import whole_shape
from training.reporting.report import write_report
from training.reporting.stopwatch import Stopwatch
from training.reporting.trackers import open_trackers
from training.trainer.disk_space import DiskBudget, DiskNeeds
from training.trainer.expert_log import ExpertLog
from training.trainer.loop import Loop, Metrics
from training.trainer.memory.budget import settle_memory, tokens_that_fit
from training.trainer.memory.estimate import RunPlan

logger = logging.getLogger(__name__)


class StageRun:
    """`finished` is the summary of a run that --resume finds complete. Then there is nothing more to call."""

    def __init__(
        self,
        label: str,
        config: RunSettings,
        folder: RunFolder,
        models: Sequence[tuple[ModelSource, EngineConfig]],
        data: dict[str, str],
        batch_products: dict[str, int],
        batch_replicas: int | None,
        seen: SeenPrompts,
    ) -> None:
        """`data` has a fingerprint by flag. `batch_replicas` keeps the batches of a pipeline's first start."""
        self._label = label
        self._config = config
        self._seen = seen
        self.folder = folder
        self.stopwatch = Stopwatch()
        for source, _ in models if config.tensor_parallel_size > 1 else ():
            check_splittable(source.config, source.name, config.tensor_parallel_size)
        contents = data | {source.flag: source.fingerprint() for source, _ in models}
        zero = {
            f'"{key}" for {source.flag}': value for source, engine in models for key, value in engine.layout.items()
        }
        self.ranks = ranks = start_ranks(config)
        dtype = DTYPE_NAMES[agree_on_dtype(config, ranks)]

        revision = {"lora_revision": ranks.on_main(lambda: lora_revision(config, folder))}
        for source, _ in models if revision["lora_revision"] == 1 else ():  # a run that release 0.1.0 began
            source.round_to_nearest()

        def identify(earlier: Identity | None) -> Identity:
            batches = Batches.of(batch_products, batch_replicas or ranks.replicas, earlier and earlier["batches"])
            kept = earlier["settings"]["dtype"] if earlier and config.dtype == "auto" else dtype
            return identity_of(config, kept, contents, zero, batches) | revision

        self._start = find_start(config, folder, ranks, identify)
        self.dtype = choose_dtype(self._start.identity["settings"]["dtype"], ranks.device)
        self.tokens_per_pass = max(
            tokens_per_pass(source.config, ranks.device, self.dtype, engine.communicates_each_pass)
            for source, engine in models
        )
        self.finished = self._start.finished
        self.batches = Batches(**self._start.identity["batches"])
        self._store = CheckpointStore(folder.path / CHECKPOINTS, ranks, folder.data_files)
        for _, engine in models:
            engine.check(DTYPE_NAMES[self.dtype], next(iter(self.batches.sizes.values())))
        if self.finished:
            self._tidy_finished()
        self._earlier_data = read_record(folder.path / DATA) if self._start.checkpoint and ranks.is_main else None
        log_start(self._start, config, folder, ranks.replicas)

    def placement(self, plan: RunPlan, longest: int, batch_flag: str) -> Placement:
        """Checks that the run fits into memory and onto the disk."""
        ranks = self.ranks
        pass_limit = tokens_that_fit(plan.pass_tokens, lambda tokens: replace(plan, pass_tokens=tokens), ranks)
        if pass_limit:
            logger.info("  passes are kept to about %s tokens, for memory", f"{pass_limit:,}")
            plan = replace(plan, pass_tokens=max(pass_limit, longest))
        gathers_whole, self._estimated_bytes = settle_memory(plan, ranks, batch_flag)
        needs = DiskNeeds(plan.models, self._config, self.dtype.itemsize)
        is_resumed = self._start.checkpoint is not None
        self._disk = DiskBudget(needs, self._config, self.folder, self._store, ranks, is_resumed)
        self._disk.check(steps=0)
        return Placement(ranks, self.dtype, longest, self._config.seed, gathers_whole, pass_limit or math.inf)

    @contextmanager
    def running(self, models: dict[str, TrainedModel[Any]]) -> Iterator[None]:
        """Takes the output folder, and puts `models` back if the run resumes."""
        config = self._config
        resumed = self._start.checkpoint
        self.checkpoints = Checkpointer(self._store, config, self.ranks, resumed, self._room_for_checkpoints)
        with without_kernels_per_shape(self.ranks.device, self.dtype), ExitStack() as stack:
            for model in models.values():
                stack.enter_context(closing(model))
            stack.enter_context(self.folder.running(self._start.identity, is_resumed=resumed is not None))
            self._store.set_aside(self._start.damaged)
            if config.save_steps:
                check_shared(self.folder.path, self.ranks)
            self._is_shared = stack.enter_context(sharing_probe(self.folder.path, self.ranks))
            self.checkpoints.include("run", self.folder)
            for name, model in models.items():
                self.checkpoints.include(name, model)
            experts = ExpertLog(models, self.folder)
            self._loop = Loop(self._label, config, self.ranks, self.checkpoints, self.stopwatch, experts)
            self.checkpoints.include("times", self.stopwatch)
            self._sinks: list[Callable[[Metrics], None]] = [self.folder.log, lambda _: self._record_times()]
            self._trackers = stack.enter_context(ExitStack())
            if self.ranks.is_main:
                first_step = self._loop.step + (resumed is not None)
                trackers = open_trackers(self.folder.tracker_settings(), self._label, first_step)
                self._sinks += self._trackers.enter_context(trackers)
            with self.checkpoints.catching_signals():
                try:
                    yield
                except SaveError as error:
                    raise UserError(f"{error} {self._keep_training()}") from None

    @property
    def steps_done(self) -> int:
        return self._loop.step

    def run_steps(
        self,
        total: int,
        upcoming: Iterable[list[int]],
        train: Callable[[int, list[int]], Metrics],
        evaluate: Callable[[], Metrics] | None,
        data: dict[str, Any],
        eval_interval: int | None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> dict[str, Any]:
        """Runs the loop, and returns its summary. `data` has the figures of the rows."""

        def marked() -> Metrics:
            assert evaluate
            self.folder.mark_logs()
            return evaluate()

        self._disk.check(total)
        if (then := self._earlier_data) and any(then.get(name) != data[name] for name in ("train", "tokens")):
            self.warn(
                "mended-rows",
                f"The run had {then.get('train')} training rows and {then.get('steps')} steps. This release reads or "
                f"tokenises that data otherwise, and goes on with {data['train']} rows and {total} steps.",
            )
        self.folder.record(DATA, {"stage": self._label, "steps": total, **data})
        try:
            evaluation = marked if evaluate else None
            summary = self._loop.run(total, upcoming, train, evaluation, self._sinks, eval_interval, should_stop)
        except (RewardError, ServerError) as error:
            saved = self.checkpoints.save(self.steps_done)
            raise UserError(f"{error} Saved {saved}; mend that, and --resume goes on from there.") from None
        return summary | {"estimated_bytes": self._estimated_bytes, "data": data}

    def warn(self, kind: str, message: str, step: int | None = None) -> None:
        """Logs a warning and keeps it for the report. `kind` is a heading of the tuning page."""
        message = f"{message} {see(kind)}"
        logger.warning("%s", message)
        self.folder.add_line(WARNINGS, {"step": step or self.steps_done, "kind": kind, "message": message})

    def save(
        self,
        trained: TrainedModel[Any],
        source: ModelSource,
        chat_format: ChatFormat,
        subfolder: str = "",
        values: Finer | None = None,
    ) -> None:
        """Saves a model that started from `source`. It takes its place when the run finishes.

        `values` stand in for its trained weights.
        """
        on_host = partial(trained.weights.on_host, values or trained.master, spill_to=self.folder.path)
        self._with_room(partial(self._save, trained, source, chat_format, subfolder, on_host))

    def save_start(
        self, trained: TrainedModel[Any], source: ModelSource, chat_format: ChatFormat, subfolder: str
    ) -> None:
        """Saves a language model as it was before its first step, in the form that `save` gives it."""

        def untrained(parameter: torch.nn.Parameter) -> torch.Tensor:
            return torch.zeros(whole_shape(parameter), device=self.ranks.device)

        def read_again() -> Any:
            if not self.ranks.is_main:
                return None
            return Weights(source.load_language_model(self.dtype), self.ranks, in_place=True, by_block=False).on_host()

        if trained.role.lora and trained.role.lora.alone:
            self.save(trained, source, chat_format, subfolder, untrained)
        else:
            self._with_room(partial(self._save, trained, source, chat_format, subfolder, read_again))

    def _with_room(self, save: Callable[[], None]) -> None:
        with self.stopwatch.timing("saving"):
            try:
                save()
            except SaveError:
                if not self._store.remove_temporary(spare_newest=True):
                    raise
                save()  # in the room that this has made

    def _save(
        self,
        trained: TrainedModel[Any],
        source: ModelSource,
        chat_format: ChatFormat,
        subfolder: str,
        on_host: Callable[[], Any],
    ) -> None:
        """Writes the whole model, and its adapter if nothing else was trained."""
        release_freed_memory()  # a whole copy is about to be made
        model = on_host()
        target = self.folder.model_folder(subfolder)
        lora = trained.role.lora
        has_adapter = lora is not None and lora.alone

        def is_finite() -> bool:
            assert model is not None
            return all(parameter.isfinite().all() for parameter in model.parameters())

        def write() -> None:
            assert model is not None
            update = take_lora(model) if lora else None
            if update and lora and has_adapter:
                start = source.start_of(model)
                whole = start.update.then(update)
                base = self.folder.final_path(start.base)
                write_update(whole, model.transformer, lora.scale, target / ADAPTER, base, start.fingerprint)
                save_beside_adapter(model, chat_format, target / ADAPTER)
                self._seen.write(target / ADAPTER)
            if not (has_adapter and self._config.save_adapter_only):
                if update:
                    update.merge_into(model.transformer)
                save_model(model, chat_format, target)
                self._seen.write(target)

        if not self.ranks.on_main(is_finite):
            raise UserError(
                f"The {trained.name}'s weights diverged, so no model was saved. Lower its learning rate. "
                + see("unstable-training")
            )
        self.on_main(write)

    def finish(self, summary: dict[str, Any]) -> None:
        """Returns on every rank only once the folder is complete."""
        self.on_main(self._record_times)
        self.on_main(lambda: self.folder.finish(summary))
        self._store.remove_temporary()
        if not self._config.save_steps:
            self._store.remove_unmarked()
        self._trackers.close()  # their files are about to move
        take_place(self.folder, self.ranks)
        logger.info("  saved to %s", self.folder.path)

    def on_main(self, write: Callable[[], Any]) -> Any:
        """For saving, on rank 0. If that fails, the run ends with a checkpoint."""
        return on_main_saving(self.folder, self.ranks, write)

    def _tidy_finished(self) -> None:
        """A kill may have come between the run's end and what follows it."""
        self._store.remove_temporary()
        if self.folder.is_aside:
            with ExitStack() as stack:
                self.ranks.on_main(lambda: bool(stack.enter_context(self.folder.locked())))
                take_place(self.folder, self.ranks)

    def _keep_training(self) -> str:
        """After a failed save, a checkpoint lets --resume try again. Returns what to tell the user."""

        def back_to_the_last_step() -> bool:
            if (self.folder.path / JOURNAL).exists():
                return False  # the files are whole, and the next command moves them
            shutil.rmtree(self.folder.model_folder(), ignore_errors=True)
            self.folder.rewind_logs()
            return True

        try:
            if not self.ranks.on_main(back_to_the_last_step):
                return "--resume tries again."
            self._check_sharing()
            saved = self.checkpoints.save(self.steps_done)
            return f"The training is kept in {saved}, and --resume saves it from there."
        except UserError as error:
            return str(error)

    def _check_sharing(self) -> None:
        if not self._is_shared():
            raise UserError("Checkpoints need an --output_dir that all nodes share.")

    def _room_for_checkpoints(self) -> int:
        self._check_sharing()
        return self._disk.room_for_checkpoints()

    def _record_times(self) -> None:
        self.folder.record(TIMES, self.stopwatch.read())


def on_main_saving(folder: RunFolder, ranks: Ranks, write: Callable[[], Any]) -> Any:
    """Call `write` on rank 0. Its failure is a SaveError on every rank."""

    def explained() -> Any:
        try:
            return write()
        except Exception as error:
            # The tokenizers library reports a full disk as a bare Exception.
            if not (isinstance(error, OSError | SafetensorError) or "(os error" in str(error)):
                raise
            raise UserError(f"Saving to {folder.path} failed ({first_line(error)}). Check its free space.") from None

    try:
        return ranks.on_main(explained)
    except UserError as error:
        raise SaveError(str(error)) from None


def take_place(folder: RunFolder, ranks: Ranks) -> None:
    """A finished run replaces the old one, if it has worked aside, and gets its report."""
    ranks.on_main(folder.take_place)
    folder.is_aside = False
    ranks.on_main(lambda: leave_report(folder.path))


def leave_report(run: Path) -> None:
    """The models are saved by now, so a report that cannot be written is not the run's failure."""
    try:
        logger.info("  report: %s", write_report(run))
    except UserError as error:
        logger.warning("No report was written: %s", error)
