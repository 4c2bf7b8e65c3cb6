"""A run replaces only the files that a run wrote, and an old run stays whole until the new one has finished."""

import itertools
import json
import os
import random
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import forks
import pytest
import tiny
import transformers
import yaml
from runs import ROOT, assert_identical
from troubles import start

from training.cli import main
from training.errors import Interrupted, UserError
from training.models.loading import ModelSource

LORA = {"lora_dim": 2, "only_optimize_lora": True}
FOREIGN = [
    "README.md", "model_notes.safetensors", "pytorch_model.bin", "actor/README.md", "actor/model.gguf",
    "adapter/notes.txt", "actor_best/model.gguf", "critic/deep/notes.txt", "checkpoints/notes.txt",
    "checkpoints/step-1000/weights.pt", "comparisons.json",
]  # fmt: skip


def contents(folder):
    """Of all that is not hidden, less the reports, which carry the time."""
    names = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    shown = (name for name in names if name.name != "report.html" and not any(part[0] == "." for part in name.parts))
    return {str(name): Path(folder, name).read_bytes() for name in shown}


def plant(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"my {name}")
    return {name: f"my {name}".encode() for name in names}


def in_every_stage(names):
    return [str(Path(stage, name)) for stage in ("", "sft", "reward", "ppo") for name in names]


def function(body):
    Path("rewards.py").write_text(f"def f(completions):\n    {body}\n")
    return "rewards.py:f"


@pytest.fixture
def short(stage_settings):
    return lambda stage: stage_settings(stage) | {"output_dir": "run", "max_steps": 2, "eval_interval": 1}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(ROOT / "tests/formats/release-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "first"), [("sft", LORA), ("ppo", {"enable_ema": True}), ("train", {})])
def test_overwrite_replaces_the_old_runs_files_and_no_others_also_after_a_move(stage, first, short):
    settings = short(stage)
    start(**settings | first | {"output_dir": "first"}, save_steps=1)
    Path("first").rename("run")
    checkpoint = "ppo/checkpoints/step-000002" if stage == "train" else "checkpoints/step-000002"
    foreign = plant("run", [*in_every_stage(FOREIGN), f"{checkpoint}/notes.txt"])
    start(**settings, seed=1, overwrite=True)
    start(**settings | {"output_dir": "fresh"}, seed=1)
    assert foreign.items() <= contents("run").items()
    assert contents("run").keys() - foreign.keys() == contents("fresh").keys()
    assert not list(Path("run").rglob(".new_run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "stage"),
    [("finished/lora", "sft"), ("finished/function", "sft"), ("finished/train", "train"), ("stopped/ppo", "ppo")],
)
def test_a_folder_of_the_first_release_loses_its_own_files_and_no_others(old, stage, release, short):
    shutil.copytree(release / old, "run")
    foreign = plant("run", in_every_stage(FOREIGN))
    start(**short(stage), overwrite=True)
    start(**short(stage) | {"output_dir": "fresh"})
    assert foreign.items() <= contents("run").items()
    assert contents("run").keys() - foreign.keys() == contents("fresh").keys()


@pytest.mark.slow
def test_a_copy_that_left_out_the_hidden_files_can_be_replaced(short):
    start(**short("ppo") | {"output_dir": "first", "reward_function": function("return [1] * len(completions)")})
    shutil.copytree("first", "run", ignore=shutil.ignore_patterns(".*"))
    start(**short("sft"), overwrite=True)
    assert not [name for name in contents("run") if "/" in name]


def test_the_shards_of_a_run_without_a_list_are_found_by_its_index(release, short):
    shutil.copytree(release / "finished/train/sft", "run")
    model = transformers.AutoModelForCausalLM.from_pretrained("run")
    model.save_pretrained("sharded", max_shard_size="20kB")
    Path("run/model.safetensors").unlink()
    assert len([shutil.copy(path, "run") for path in Path("sharded").glob("model*")]) > 2
    start(**short("sft"), overwrite=True)
    assert [path.name for path in Path("run").glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("place", ["actor", "adapter"])
def test_data_and_a_start_model_inside_the_folder_stay(place, short):
    settings = short("sft") | LORA
    start(**settings)
    settings["model_name_or_path"] = shutil.copytree(settings["model_name_or_path"], f"run/{place}/base")
    settings["data_path"] = [shutil.copy(settings["data_path"][0], f"run/{place}/pairs.jsonl")]
    inputs = {name: content for name, content in contents("run").items() if "base/" in name or "pairs" in name}
    start(**settings, overwrite=True)
    assert inputs.items() <= contents("run").items()


def test_an_input_that_the_old_run_wrote_is_refused(short):
    start(**short("ppo"))
    Path("linked").mkdir()
    for path in Path("run/actor").iterdir():
        Path("linked", path.name).symlink_to(path.resolve())
    before = contents("run")
    for changes in (
        {"model_name_or_path": "run/actor_best"},
        {"model_name_or_path": "linked"},
        {"data_path": ["run/samples.jsonl"], "data_split": "1,0,0"},
    ):
        with pytest.raises(UserError, match="which it starts from"):
            start(**short("sft") | changes, overwrite=True)
    assert contents("run") == before


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        ("sft", "adapter_config.json"),
        ("sft", "model-00001-of-00002.safetensors"),
        ("ppo", "actor_best/added_tokens.json"),
        ("train", "ppo/critic/vocab.json"),
    ],
)
def test_a_file_that_would_mix_into_the_new_model_is_refused_before_training(stage, name, short):
    foreign = plant("run", [name])
    with pytest.raises(UserError, match=f"run/{name}, which is not a run's"):
        start(**short(stage), overwrite=True)
    assert contents("run") == foreign


@pytest.mark.slow
def test_a_file_that_gets_in_the_way_during_the_run_costs_neither_itself_nor_the_training(short):
    start(**short("ppo"), eval_fraction=0)
    body = "import pathlib; pathlib.Path('run/samples.jsonl').write_text('mine'); return [1] * len(completions)"
    settings = short("ppo") | {"reward_function": function(body)}
    with pytest.raises(UserError, match=r"run/samples\.jsonl, which is not a run's.*--resume"):
        start(**settings, overwrite=True)
    assert Path("run/samples.jsonl").rename("mine.txt").read_text() == "mine"
    start(**settings, resume=True)
    assert not Path("run/.new_run").exists()
    assert "rewards.py" in Path("run/config.yaml").read_text()


@pytest.mark.slow
def test_train_leaves_all_old_stages_in_place_until_the_new_ones_have_finished(short):
    settings = short("train") | LORA | {"reward_function": function("return list(map(len, completions))")}
    start(**settings | {"output_dir": "unbroken"}, seed=1)
    start(**settings)
    old = contents("run")
    function("raise ValueError")
    with pytest.raises(UserError, match="--resume goes on"):
        start(**settings, seed=1, overwrite=True)
    assert contents("run") == old
    with pytest.raises(UserError, match=r"a finished run, and in run/\.new_run an unfinished replacement"):
        start(**settings)
    assert main(["report", "run"]) == 0
    assert "unfinished: step 0 of 2" in Path("run/.new_run/report.html").read_text()
    assert "unfinished: step" not in Path("run/report.html").read_text()

    function("return list(map(len, completions))")
    start(**settings, seed=1, resume=True)
    assert_identical("run", "unbroken")
    assert not [name for name, content in contents("run").items() if b".new_run" in content]
    sft = str(Path("run/sft").resolve())
    assert yaml.safe_load(Path("run/ppo/config.yaml").read_text())["actor_model_name_or_path"] == sft
    assert json.loads(Path("run/reward/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == sft


@pytest.mark.slow
def test_train_with_both_flags_does_again_only_the_stages_that_have_changed(short):
    settings = short("train")
    start(**settings | {"output_dir": "unbroken"}, kl_coef=0.5)
    start(**settings)
    old, written = contents("run"), Path("run/reward/model.safetensors").stat().st_mtime_ns
    with pytest.raises(Interrupted):
        start(**settings, kl_coef=0.5, resume=True, overwrite=True, troubles={"signalled": ("SIGTERM", "pause", 3)})
    assert contents("run") == old
    start(**settings, kl_coef=0.5, resume=True)
    assert_identical("run", "unbroken")
    assert Path("run/reward/model.safetensors").stat().st_mtime_ns == written


@pytest.mark.slow
def test_a_stage_can_be_replaced_alone_in_the_folder_of_train(short):
    start(**short("train"))
    old, alone = contents("run"), short("sft") | {"output_dir": "run/sft", "seed": 1, "overwrite": True}
    with pytest.raises(Interrupted):
        start(**alone, troubles={"signalled": ("SIGTERM", "pause", 2)})
    assert contents("run") == old
    with pytest.raises(UserError, match="holds the run of `train`"):
        start(**short("sft"), resume=True)
    start(**short("train"), seed=2, overwrite=True)
    assert not list(Path("run").rglob(".new_run"))
    old = contents("run")
    start(**alone)
    assert {name.split("/")[0] for name, _ in contents("run").items() ^ old.items()} == {"sft"}


def test_after_a_killed_overwrite_a_run_without_flags_stops_and_the_old_model_is_there(short):
    start(**short("sft"))
    old = contents("run")
    with pytest.raises(KeyboardInterrupt):
        start(**short("sft"), seed=1, overwrite=True, troubles={"crash": ("log", 2)})
    with pytest.raises(UserError, match="--resume goes on with it, and --overwrite starts again"):
        start(**short("sft"), seed=1)
    assert contents("run") == old


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "change"), [("sft", {"seed": 2}), ("train", {"kl_coef": 0.5}), ("train", {"data_path": ["other.jsonl"]})]
)
def test_a_killed_overwrite_with_no_checkpoint_takes_other_settings_only_with_overwrite(stage, change, short):
    tiny.write_rows(Path("other.jsonl"), tiny.pairs(50))
    settings = short(stage) | {"seed": 1}
    start(**short(stage))
    old = contents("run")
    with pytest.raises(KeyboardInterrupt):
        start(**settings, overwrite=True, troubles={"crash": ("log", 2)})
    with pytest.raises(UserError, match=f"cannot be resumed.*--{next(iter(change))}"):
        start(**settings | change, resume=True)
    assert contents("run") == old
    if "data_path" in change:
        start(**settings, resume=True)
    else:
        start(**settings | change, resume=True, overwrite=True)
    assert contents("run") != old


def test_a_model_without_its_summary_is_not_replaced_by_a_resume_with_other_settings(short):
    start(**short("sft"))
    Path("run/summary.json").unlink()
    with pytest.raises(UserError, match="--seed was"):
        start(**short("sft"), seed=1, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_emptied", [True, False])
@pytest.mark.parametrize("own", ["config.yaml", "metrics.jsonl", "model"])
def test_the_list_does_not_cover_what_the_user_has_put_in_the_runs_place(own, is_emptied, short, capsys):
    settings = short("sft")
    start(**settings)
    written = Path("run/config.yaml").read_text()
    for path in Path("run").glob("[!.]*") if is_emptied else ():
        path.unlink()
    if own == "model":
        shutil.copytree(settings["model_name_or_path"], "run", dirs_exist_ok=True)
    else:
        Path("run", own).write_text("# mine\n" + (written if is_emptied else written.partition("\n")[2]))
    before = contents("run")
    Path("copy.yaml").write_text(written)
    config = "run/config.yaml" if own == "config.yaml" else "copy.yaml"
    assert main(["sft", "--config", config, "--overwrite"]) == 2
    assert "which is not a run's" in capsys.readouterr().err
    assert contents("run") == before


def test_an_emptied_folder_takes_a_new_run(short):
    start(**short("sft"))
    for path in Path("run").glob("[!.]*"):
        path.unlink()
    start(**short("sft"), seed=1)
    assert json.loads(Path("run/identity.json").read_text())["settings"]["seed"] == 1


@pytest.mark.slow
def test_files_of_others_in_a_finished_stage_stop_only_a_run_that_would_write_there(short):
    settings = short("train")
    with pytest.raises(Interrupted):
        start(**settings, troubles={"signalled": ("SIGTERM", "pause", 5)})
    plant("run", ["sft/tokenizer.model", "sft/special_tokens_map.json"])
    Path("run/sft/special_tokens_map.json").write_text("{}")
    summary = start(**settings, resume=True)
    Path("run/ppo/actor").symlink_to(Path("run/ppo/actor").rename("elsewhere").resolve())
    before = contents("run")
    assert start(**settings, resume=True).keys() == summary.keys()
    with pytest.raises(UserError, match="run/ppo/actor, which is not a run's"):
        start(**settings, kl_coef=0.5, resume=True, overwrite=True)
    assert contents("run") == before
    assert not Path("run/.new_run").exists()


def test_a_run_of_the_first_release_is_known_with_a_comment_in_its_config(release, short):
    shutil.copytree(release / "stopped/sft", "run")
    Path("run/config.yaml").write_text("# my note\n" + Path("run/config.yaml").read_text())
    with pytest.raises(UserError, match="cannot be resumed: --"):  # it is recognised, and has other settings
        start(**short("sft"), resume=True)
    start(**short("sft"), overwrite=True)


def test_the_run_that_the_first_release_set_aside_is_named_and_never_removed(release, short, caplog):
    shutil.copytree(release / "finished/lora", "run/.previous_run")
    for name in ("config.yaml", "identity.json", "metrics.jsonl"):
        shutil.copy(release / "stopped/sft" / name, "run")
    with pytest.raises(UserError, match=r"run/\.previous_run holds an earlier run"):
        start(**short("sft"))
    start(**short("sft"), overwrite=True)
    assert "run/.previous_run holds an earlier run" in caplog.text
    assert contents("run/.previous_run") == contents(release / "finished/lora")


@pytest.mark.parametrize("name", ["../mine.txt", "link/mine.txt"])
def test_a_journal_in_a_models_folder_reaches_nothing_outside_it(name, model_folder):
    shutil.copytree(model_folder("gpt2"), "model")
    Path("mine.txt").write_text("mine")
    Path("model/link").symlink_to(Path.cwd())
    plan = {"format_version": 1, "source": ".saving", "new": [], "old": [name]}
    Path("model/.d3rlhf-swap.json").write_text(json.dumps(plan))
    with pytest.raises(UserError):
        ModelSource("model", "--model_name_or_path")
    assert Path("mine.txt").exists()


def run_watched(folder, settings, killed_at, copied_at):
    """Counts the changes to files in `run`. A copy made just before one is what a kill there would leave."""
    os.chdir(folder)
    changes, is_copying = itertools.count(), False

    def watch(event, arguments):
        nonlocal is_copying
        is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        is_change |= event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_copying or not is_change or not str(arguments[0]).removeprefix(f"{folder}/").startswith("run/"):
            return
        if (number := next(changes)) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if number in copied_at:
            is_copying = True
            shutil.copytree("run", f"copies/{number}")
            is_copying = False

    sys.addaudithook(watch)
    start(**settings)
    Path("changes").write_text(str(next(changes)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "train"])
def test_an_overwrite_that_is_killed_anywhere_leaves_the_old_or_the_new_run_whole(stage, short, tmp_path):
    start(**short(stage) | LORA | {"output_dir": "old"}, save_steps=2)
    foreign = plant("old", in_every_stage(FOREIGN))
    old, settings = contents("old"), short(stage) | {"seed": 1}

    def overwrite(killed_at=None, copied_at=()):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("old", "run")
        process = forks.context().Process(
            target=run_watched, args=(tmp_path, settings | {"overwrite": True}, killed_at, copied_at)
        )
        process.start()
        process.join(timeout=300)
        process.kill()
        assert process.exitcode == (0 if killed_at is None else -signal.SIGKILL)

    def models(found, place=""):
        names = [name for name in found if name.endswith(".safetensors") and "notes" not in name]
        return {name: found[name] for name in names if not place or Path(name).parent == Path(place)}

    def check(folder):
        """Returns which of the two it holds."""
        found = contents(folder)
        for name in (name for name in found if Path(name).name == "config.json"):  # as plain Transformers finds it
            place = str(Path(name).parent)
            assert models(found, place) in (models(old, place), models(new, place))
            assert Path(folder, place, "tokenizer.json").exists()
        if "summary.json" not in found:
            ModelSource(str(Path(folder, "ppo/actor" if stage == "train" else "")), "--model_name_or_path")
            found = contents(folder)
        assert foreign.items() <= found.items()
        assert found == old or (found.keys() == new.keys() and models(found) == models(new))
        return "old" if found == old else "new"

    generator = random.Random(0)
    overwrite(copied_at={number for number in range(2000) if generator.random() < 0.3})
    new, changes = contents("run"), int(Path("changes").read_text())
    assert models(new) != models(old)
    assert {check(folder) for folder in Path("copies").iterdir()} == {"old", "new"}
    for half in (range(changes // 2), range(changes // 2, changes)):
        overwrite(killed_at=generator.choice(half))
        check("run")
        start(**settings, resume=True, overwrite=True)
        assert check("run") == "new"
