"""The table of commands, and how each gets from its settings to the library.

Each imports its library only once its arguments and inputs are known to be good: torch takes seconds to import.
"""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import training
from data_utils.common.allocator import tune_for_deduplication
from data_utils.common.output_files import write_atomically
from data_utils.dedup import DedupConfig, deduplicate
from data_utils.errors import DataError
from training.cli.chat_flags import with_chat_flags
from training.cli.console import say
from training.cli.parser import Call, Command, Positional
from training.cli.process import ending_quietly_on_a_closed_pipe, frozen_imports, logging_ahead, set_up_training
from training.cli.settings import refuse_urls, resolve
from training.config.commands import (
    DPOConfig,
    InitConfig,
    KTOConfig,
    PPOConfig,
    PrepareConfig,
    RewardConfig,
    SFTConfig,
    TrainConfig,
)
from training.config.deepspeed_files import bundled_folder
from training.config.evaluation import DEFAULT_REWARD_MODEL, ChatConfig, EvalConfig, ReportConfig, ScoreConfig
from training.config.export import ExportConfig
from training.config.files import full_path
from training.config.grpo import GRPOConfig
from training.config.run import RunSettings, SupervisedSettings
from training.errors import UserError, first_line, see
from training.evaluation.defaults import eval_settings, named_model
from training.evaluation.output_file import check_output
from training.folders.layout import STAGES
from training.folders.saved_runs import saved_run
from training.launcher import place

logger = logging.getLogger(__name__)


def _train(call: Call) -> None:
    config = with_chat_flags(resolve(call.config, call.yaml_files, call.flags), call.chat_flags)
    refuse_urls(vars(config))
    with _pointing_to_help():
        config = _with_script_as_module(config, call.script)
        from training.stages.inputs import check_run

        with logging_ahead():
            check_run(config)
        with frozen_imports() as freeze:
            set_up_training(max(stage or 0 for name, stage in vars(config).items() if name.endswith("zero_stage")))
            run = getattr(training, "run_pipeline" if call.name == "train" else f"run_{call.name}")
            freeze()
            run(config)
    logger.info("Next: %s", shlex.join(_next_command(call, config)))


def _with_script_as_module(config: RunSettings, script: Path | None) -> RunSettings:
    """A train.py that brings the data's class counts as a --dataset_module, so that later commands find the class."""
    from data_utils.sources.lookup import needs_program

    modules = config.dataset_module or []
    if not script or script.suffix != ".py" or full_path(script) in map(full_path, modules):
        return config
    text = getattr(config, "unsupervised_dataset_name", None)
    names = [*config.data_path, *(config.sft_only_data_path or ()), *([text] if text else [])]
    return config.changed(dataset_module=[str(script), *modules]) if any(map(needs_program, names)) else config


def _prepare(call: Call) -> object:
    config = resolve(PrepareConfig, call.yaml_files, call.flags)
    refuse_urls(vars(config))
    manages_caches = config.list_caches or config.clear_caches
    if not manages_caches:
        from training.stages.inputs import check_prepare

        with logging_ahead():
            check_prepare(config)
    with frozen_imports() as freeze:
        from training.stages.prepare import FORMAT_VERSION, manage_caches, run_prepare

        freeze()
        summary = manage_caches(config) if manages_caches else run_prepare(config, call.colour)
    return {"format_version": FORMAT_VERSION, **summary}


def _eval(call: Call) -> object:
    with _evaluating(call):
        config, provenance = eval_settings(call.given)
        check_output(config, config.data_path, (".json",))
        from training.stages.inputs import check_eval

        with logging_ahead(), redirect_stdout(sys.stderr):
            check_eval(config)
        from training.evaluation.evaluate import run_eval

        with redirect_stdout(sys.stderr):  # what a reward function prints must not land before the JSON
            return run_eval(config, provenance)


def _score(call: Call) -> object:
    with _evaluating(call):
        if call.as_json and _prints_rows(call):
            raise UserError(
                "--json needs standard output for itself, where the rows would go. Add --output or --audit."
            )
        given = dict(call.given)
        if not given.get("reward_function"):
            given.setdefault("reward_model_name_or_path", DEFAULT_REWARD_MODEL)
        config = ScoreConfig(**given)
        check_output(config, config.data_path or (), (".jsonl", ".ndjson", ".jsonl.gz", ".jsonl.zst"))
        from training.stages.inputs import check_score

        with logging_ahead(), redirect_stdout(sys.stderr):
            check_score(config)
        from training.evaluation.score import run_score

        return run_score(config)


def _prints_rows(call: Call) -> bool:
    return not (call.given.get("output") or call.given.get("audit"))


def _chat(call: Call) -> None:
    with _evaluating(call):
        config = ChatConfig(**call.given)
        config.model_name_or_path = named_model(call.given)
        from training.stages.inputs import check_chat

        with logging_ahead():
            check_chat(config)
        from training.evaluation.chat import run_chat

        run_chat(config)


def _export(call: Call) -> None:
    with _evaluating(call):
        config = ExportConfig(**call.given)
        config.model_name_or_path = named_model(call.given)
        from training.stages.inputs import check_export

        with logging_ahead():
            check_export(config)
        from training.export.run import run_export

        say(f"Wrote {run_export(config)}")


def _report(call: Call) -> None:
    config = ReportConfig(**call.given)
    refuse_urls(vars(config), {"run": "RUN"})
    from training.reporting.report import write_report

    say(f"Wrote {write_report(Path(config.run), Path(config.output) if config.output else None)}")


def _dedup(call: Call) -> object:
    if not (call.given.get("inputs") and call.given.get("output")):
        raise UserError("Give the inputs first, and then --output FILE. See d3rlhf dedup --help.")
    _spare_config_files(call)
    tune_for_deduplication()
    return deduplicate(DedupConfig(**call.given))


def _init(call: Call) -> None:
    """If the copy would replace an edited file unasked, nothing is copied."""
    config = InitConfig(**call.given)
    refuse_urls(vars(config), {"folder": "DIR"})
    target = Path(config.folder)
    try:
        shipped = {
            target / name / source.name: source.read_bytes()
            for name in ("launch", "ds_configs")
            for source in sorted(bundled_folder(name).glob("*.*"))
        }
        # A train.py may be another project's, or hold the user's classes. So not even --overwrite replaces one.
        script = target / "train.py"
        content = bundled_folder("launch").with_name(script.name).read_bytes()
        keeps_script = os.path.lexists(script) and not (script.is_file() and script.read_bytes() == content)
        if not keeps_script:
            shipped[script] = content
        needed = [copy for copy, content in shipped.items() if not copy.exists() or copy.read_bytes() != content]
        edited = [str(copy) for copy in needed if copy.exists()]
        if edited and not config.overwrite:
            raise UserError(f"These differ from the shipped files: {', '.join(edited)}. --overwrite replaces them.")
        for copy in needed:
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, shipped[copy])
            if copy.suffix == ".sh":
                copy.chmod(0o755)
    except OSError as error:
        raise UserError(f"{target} cannot be written ({error.strerror}). Choose another folder.") from None
    if keeps_script:
        say(f"Wrote launch/ and ds_configs/ into {target.resolve()}")
        print("Its train.py is kept. For the shipped one, move that away and run init again.")
        print("Next, in that folder: deepspeed launch/stage1.sh")
    else:
        say(f"Wrote train.py, launch/ and ds_configs/ into {target.resolve()}")
        print("Next, in that folder: python train.py, or stage by stage: deepspeed launch/stage1.sh")


_MODEL = Positional("model_name_or_path", "MODEL", "?", has_flag=True)
_DATA = Positional("data_path", "INPUT", "*", has_flag=True)
COMMANDS = {
    "train": Command(TrainConfig, _train),
    "sft": Command(SFTConfig, _train),
    "reward": Command(RewardConfig, _train),
    "ppo": Command(PPOConfig, _train),
    "grpo": Command(GRPOConfig, _train),
    "dpo": Command(DPOConfig, _train),
    "kto": Command(KTOConfig, _train),
    "prepare": Command(PrepareConfig, _prepare, has_json=True),
    "eval": Command(EvalConfig, _eval, _MODEL, has_json=True),
    "score": Command(ScoreConfig, _score, _DATA, has_json=True, prints_results=_prints_rows),
    "chat": Command(ChatConfig, _chat, _MODEL, prints_results=lambda call: True),
    "export": Command(ExportConfig, _export, _MODEL),
    "report": Command(ReportConfig, _report, Positional("run", "RUN")),
    "dedup": Command(DedupConfig, _dedup, Positional("inputs", "INPUT", "*"), has_json=True),
    "init": Command(InitConfig, _init, Positional("folder", "DIR")),
}


@contextmanager
def _evaluating(call: Call) -> Iterator[None]:
    """What eval, score, chat and export share."""
    if place().size > 1:
        raise UserError(f"d3rlhf {call.name} runs in one process. Start it without the launcher.")
    refuse_urls(call.given)
    _spare_config_files(call)
    with _pointing_to_help(), ending_quietly_on_a_closed_pipe():
        yield


def _spare_config_files(call: Call) -> None:
    for name in {"output", "removed"} & call.given.keys():
        for file in call.yaml_files:
            if full_path(call.given[name]) == full_path(file):
                raise UserError(f"--{name} would replace --config {file}, and an input is never written.")


@contextmanager
def _pointing_to_help() -> Iterator[None]:
    """Bad data and a lack of memory end in one line that names their section of the docs."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{error} {see('data-that-will-not-load')}") from None
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
            raise
        logger.debug("Memory ran out", exc_info=True)
        raise UserError(f"Memory ran out ({first_line(error)[:200]}). {see('running-out-of-memory')}") from None


def _next_command(call: Call, config: RunSettings) -> list[str]:
    """The next stage, or `chat` after the last. SFT is the last if it has left no rows to the others."""
    output = Path(config.output_dir)
    final_models = {"dpo": ".", "kto": ".", "ppo": "actor", "grpo": "actor", "train": "ppo/actor"}
    if (run := saved_run(config.output_dir)) and run.data().get("left_to_other_stages") == 0:
        final_models["sft"] = "."
    in_4bit = ["--load_in_4bit"] if config.load_in_4bit else []
    if call.name in final_models:
        return ["d3rlhf", "chat", "--model_name_or_path", str(output / final_models[call.name]), *in_4bit]

    place = STAGES.index(call.name) + 1
    stage = STAGES[place]
    if isinstance(config, RewardConfig):
        values = {"actor_model_name_or_path": config.model_name_or_path, "critic_model_name_or_path": str(output)}
    else:
        values = {"model_name_or_path": str(output)}
    values["output_dir"] = str(output.with_name(stage) if output.name == call.name else output / stage)
    words = ["deepspeed", str(call.script.with_name(f"stage{place + 1}.sh"))] if call.script else ["d3rlhf", stage]
    defaults = COMMANDS[stage].config()
    for name, value in values.items():
        if value != getattr(defaults, name):
            words += [f"--{name}", value]
    if isinstance(config, SupervisedSettings) and config.only_optimize_lora:  # or the next stage would train in full
        for prefix in ("actor_", "critic_") if stage == "ppo" else ("",):
            words += [f"--{prefix}lora_dim", str(config.lora_dim)]
        words += in_4bit or ["--only_optimize_lora"]
    return words
