"""What every stage does around its training: it joins the ranks, resumes, places its models and saves them."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError

from data_utils.common.allocator import release_freed_memory
from data_utils.tokenization.chat_format import ChatFormat
from training.checkpoint.checkpointer import Checkpointer
from training.checkpoint.identity import Batches, differences, identity_of
from training.checkpoint.shared_folder import check_shared, sharing_probe
from training.checkpoint.store import Checkpoint, CheckpointStore
from training.config.run import RunSettings
from training.engine.ds_config import EngineConfig
from training.engine.placement import Placement
from training.engine.ranks import Ranks
from training.engine.runtime import DTYPE_NAMES, choose_dtype, keep_freed_memory, start_ranks, without_kernels_per_shape
from training.engine.tensor_parallel import check_splittable
from training.engine.trained_model import TrainedModel
from training.errors import ChangedRunError, RewardError, SaveError, UserError, first_line, see
from training.folders.layout import CHECKPOINTS, JOURNAL, RUN_CONFIG, WARNINGS
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.models.saving import save_adapter, save_model
from training.models.seen_prompts import SeenPrompts
from training.reporting.report import write_report
from training.reporting.sinks import open_sinks
from training.reporting.stopwatch import Stopwatch
from training.trainer.disk_space import DiskBudget, DiskNeeds
from training.trainer.loop import Loop, Metrics
from training.trainer.memory.budget import settle_memory, tokens_that_fit
from training.trainer.memory.estimate import ModelPlan, RunPlan

logger = logging.getLogger(__name__)


def leave_report(folder: RunFolder) -> None:
    """The models are saved by now, so a failure here is not the run's."""
    try:
        logger.info("  report: %s", write_report(folder.path))
    except UserError as error:
        logger.warning("No report was written: %s", error)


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
        self._label, self._config, self.folder = label, config, folder
        self._seen = seen
        self.stopwatch = Stopwatch()
        for source, _ in models if config.tensor_parallel_size > 1 else ():
            check_splittable(source.config, source.name, config.tensor_parallel_size)
        contents = data | {source.flag: source.fingerprint() for source, _ in models}
        zero = {
            f'"{key}" for {source.flag}': value for source, engine in models for key, value in engine.layout.items()
        }
        self.ranks = ranks = start_ranks(config.tensor_parallel_size)
        self.dtype = choose_dtype(config.dtype, ranks.device)
        folder.is_aside = ranks.on_main(lambda: folder.is_aside)  # another node's folder may be its own
        self._store = CheckpointStore(folder.path / CHECKPOINTS, ranks, folder.data_files)
        self._resumed: Checkpoint | None = None
        self._damaged: list[str] = []
        self.finished: dict[str, Any] | None
        self.finished, earlier = ranks.on_main(folder.finished_run) if config.resume else (None, None)
        if config.resume and self.finished is None:
            self._resumed, self._damaged = self._store.newest()
            earlier = self._resumed.state["run"] if self._resumed else None
            if not (earlier or config.overwrite):  # it starts again, and other settings must not cost a model
                earlier = ranks.on_main(lambda: folder.identity() if folder.replaces_work() else None)

        def identify(earlier: dict[str, Any] | None) -> dict[str, Any]:
            self.batches = Batches.of(batch_products, batch_replicas or ranks.replicas, earlier and earlier["batches"])
            return identity_of(config, DTYPE_NAMES[self.dtype], contents, zero, self.batches)

        self._identity = identify(earlier)
        if earlier and (changes := differences(earlier, self._identity, config)):
            if not (self.finished and config.overwrite):
                raise ChangedRunError(
                    f"The run in {folder.path} cannot be resumed: {'; '.join(changes)}. "
                    f"Put that back, as --config {folder.path / RUN_CONFIG} does; "
                    "or start again with --overwrite in place of --resume."
                )
            self.finished, self._identity = None, identify(None)
        self._check_ranks_agree()
        for _, engine in models:
            engine.check(DTYPE_NAMES[self.dtype], next(iter(self.batches.sizes.values())))
        if self.finished:
            self._tidy_finished()
        elif not self._resumed:
            folder.is_aside = ranks.on_main(folder.holds_work)
            self._store = CheckpointStore(folder.path / CHECKPOINTS, ranks, folder.data_files)
        self._log_start()

    def placement(self, models: Sequence[ModelPlan], longest: int, batch_flag: str, **work: Any) -> Placement:
        """`work` has the sizes that `RunPlan` takes from the stage."""
        ranks = self.ranks
        if ranks.device.type == "cpu":
            keep_freed_memory(max(model.zero_stage for model in models), ranks.size)
        plan = RunPlan(tuple(models), self.dtype.itemsize, ranks.replicas, ranks.tensor_size, **work)
        pass_limit = tokens_that_fit(plan.pass_tokens, lambda tokens: replace(plan, pass_tokens=tokens), ranks)
        if pass_limit:
            logger.info("  passes are kept to about %s tokens, for memory", f"{pass_limit:,}")
            plan = replace(plan, pass_tokens=max(pass_limit, longest))
        gathers_whole, self._estimated_bytes = settle_memory(plan, ranks, batch_flag)
        needs = DiskNeeds.of(models, self._config, self.dtype.itemsize)
        self._disk = DiskBudget(needs, self._config, self.folder, self._store, ranks, self._resumed is not None)
        self._disk.check(steps=0)
        return Placement(ranks, self.dtype, longest, self._config.seed, gathers_whole, pass_limit or math.inf)

    @contextmanager
    def running(self, models: dict[str, TrainedModel[Any]]) -> Iterator[None]:
        """Takes the output folder, and puts `models` back if the run resumes."""
        config, resumed = self._config, self._resumed
        self.checkpoints = Checkpointer(self._store, config, self.ranks, resumed, self._room_for_checkpoints)
        with without_kernels_per_shape(self.ranks.device, self.dtype), ExitStack() as stack:
            for model in models.values():
                stack.enter_context(closing(model))
            stack.enter_context(self.folder.running(self._identity, is_resumed=resumed is not None))
            self._store.set_aside(self._damaged)
            if config.save_steps:
                check_shared(self.folder.path, self.ranks)
            self._is_shared = stack.enter_context(sharing_probe(self.folder.path, self.ranks))
            self.checkpoints.include("run", self.folder)
            for name, model in models.items():
                self.checkpoints.include(name, model)
            self._loop = Loop(self._label, config, self.ranks, self.checkpoints, self.stopwatch)
            self.checkpoints.include("times", self.stopwatch)
            self._sinks: list[Callable[[Metrics], None]] = [self.folder.log, lambda _: self._record_times()]
            self._open_sinks = stack.enter_context(ExitStack())
            if self.ranks.is_main:
                first_step = self._loop.step + (resumed is not None)
                sinks = open_sinks(self.folder.tracker_settings(), self._label, first_step)
                self._sinks += self._open_sinks.enter_context(sinks)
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
    ) -> dict[str, Any]:
        """`data` has the figures of the rows."""

        def marked() -> Metrics:
            assert evaluate
            self.folder.mark_logs()
            return evaluate()

        self._disk.check(total)
        self.folder.record("data.json", {"stage": self._label, "steps": total, **data})
        try:
            summary = self._loop.run(total, upcoming, train, marked if evaluate else None, self._sinks, eval_interval)
        except RewardError as error:
            saved = self.checkpoints.save(self.steps_done)
            raise UserError(f"{error} Saved {saved}; mend that, and --resume goes on from there.") from None
        return summary | {"estimated_bytes": self._estimated_bytes, "data": data}

    def warn(self, kind: str, message: str, step: int | None = None) -> None:
        """`kind` is a heading of the tuning page."""
        message = f"{message} {see(kind)}"
        logger.warning("%s", message)
        self.folder.add_line(WARNINGS, {"step": step or self.steps_done, "kind": kind, "message": message})

    def save(
        self, trained: TrainedModel[Any], source: ModelSource, chat_format: ChatFormat, subfolder: str = ""
    ) -> None:
        try:
            self._save(trained, source, chat_format, subfolder)
        except SaveError:
            if not self._store.remove_temporary(spare_newest=True):
                raise
            self._save(trained, source, chat_format, subfolder)  # in the room that this has made

    def _save(self, trained: TrainedModel[Any], source: ModelSource, chat_format: ChatFormat, subfolder: str) -> None:
        release_freed_memory()  # a whole copy is about to be made
        model, target = trained.weights.on_host(), self.folder.model_folder(subfolder)

        def is_finite() -> bool:
            assert model is not None
            return all(parameter.isfinite().all() for parameter in model.parameters())

        def write() -> None:
            assert model is not None
            alone = trained.role.lora is not None and trained.role.lora.alone
            if alone:
                save_adapter(model, chat_format, target / "adapter", self.folder.final_path(source.name_from_anywhere))
                self._seen.write(target / "adapter")
            if not (alone and self._config.save_adapter_only):
                save_model(model, chat_format, target)
                self._seen.write(target)

        with self.stopwatch.timing("saving"):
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
        self._open_sinks.close()  # their files are about to move
        self._take_place()
        logger.info("  saved to %s", self.folder.path)

    def on_main(self, write: Callable[[], Any]) -> Any:
        """For saving, on rank 0. If that fails, the run ends with a checkpoint."""
        return on_main_saving(self.folder, self.ranks, write)

    def _take_place(self) -> None:
        self.ranks.on_main(self.folder.take_place)
        self.folder.is_aside = False
        self.ranks.on_main(lambda: leave_report(self.folder))

    def _tidy_finished(self) -> None:
        """A kill may have come between the run's end and what follows it."""
        self._store.remove_temporary()
        if self.folder.is_aside:
            with ExitStack() as stack:
                self.ranks.on_main(lambda: bool(stack.enter_context(self.folder.locked())))
                self._take_place()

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
            return (
                f"The training is kept in {self.checkpoints.save(self.steps_done)}, and --resume saves it from there."
            )
        except UserError as error:
            return str(error)

    def _check_sharing(self) -> None:
        if not self._is_shared():
            raise UserError("Checkpoints need an --output_dir that all nodes share.")

    def _room_for_checkpoints(self) -> int:
        self._check_sharing()
        return self._disk.room_for_checkpoints()

    def _record_times(self) -> None:
        self.folder.record("times.json", self.stopwatch.read())

    def _check_ranks_agree(self) -> None:
        """With node-local files, a node may have an older copy of the data."""
        first, *others = self.ranks.each(lambda: self._identity)
        for rank, other in enumerate(others, start=1):
            if changes := differences(first, other, self._config):
                raise UserError(
                    f"Rank {rank} has another run than rank 0: {'; '.join(changes)}. "
                    "Give every node the same flags, and the same copy of the data and the models."
                )

    def _log_start(self) -> None:
        if self.finished:
            logger.info("  %s is finished already", self.folder.path)
            return
        if self._resumed:
            logger.info("  resuming from %s", self._resumed.folder)
        elif self._config.resume:
            logger.info("  %s has no checkpoint, so the run starts from its beginning", self.folder.path)
        if self.folder.is_aside:
            logger.info("  the old run stays in place until this one, in %s, has finished", self.folder.path)
        if self.batches.replicas != self.ranks.replicas:
            logger.info(
                "  the global batch of %d rows is kept, and is now shared by %d in place of %d",
                *(next(iter(self.batches.sizes.values())), self.ranks.replicas, self.batches.replicas),
            )
