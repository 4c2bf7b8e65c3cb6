import json
import runpy
import shutil
from pathlib import Path

import architectures
import pytest
import release
import tiny
import torch
import transformers
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from runs import weights
from troubles import start

from training.cli import main
from training.export import run
from training.export.lineage import public_name
from training.models.seen_prompts import SeenPrompts

HOSTILE = "a`` <img src=x> [b](c) *d*\n# e.jsonl"


def export(model, output="out", *flags, status=0):
    assert main(["export", str(model), "--output", str(output), *flags]) == status


def card_of(folder="out"):
    card = ModelCard.load(Path(folder, "README.md"))
    return card.data.to_dict(), card.text


def stages_of(folder="out"):
    return [line.partition(": ")[2] for line in card_of(folder)[1].splitlines() if line.startswith("## Stage")]


def assert_publishable(folder="out"):
    for path, content in release.contents(folder).items():
        assert b"/tmp/" not in content, path
        assert str(Path.cwd().parent).encode() not in content, path


@pytest.mark.slow
@pytest.mark.parametrize("moved", [False, True])
def test_the_card_follows_the_first_releases_runs_back_to_the_base(moved):
    release.unpack(moved)
    export("finished/train")
    assert stages_of() == ["Supervised fine-tuning", "PPO"]
    metadata, text = card_of()
    assert metadata == {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["d3-rlhf"]}
    for expected in (
        "from `base`",
        "`pairs.jsonl`, 22 training",
        "model reward, trained on pairs.jsonl",
        "kl_coef: 0.1",
    ):
        assert expected in text
    torch.testing.assert_close(weights("out"), weights("finished/train/ppo/actor"), atol=0, rtol=0)
    assert_publishable()
    export("finished/train/ppo/actor_best", "best")
    assert "best held-out reward\n" in card_of("best")[1]
    assert "Steps: 2\n" in card_of("best")[1]
    export("finished/train/ppo/critic", "critic")
    assert stages_of("critic") == ["Supervised fine-tuning", "Reward modelling", "PPO, its critic"]


def test_a_reward_model_keeps_its_scores():
    release.unpack()
    export("finished/train/reward")
    ours, theirs = (tiny.load_scalar_model(folder) for folder in ("out", "finished/train/reward"))
    assert float(ours.offset) == float(theirs.offset) != 0
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert card_of()[0]["pipeline_tag"] == "text-classification"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_text", "mistral3"])
def test_a_reward_models_card_says_how_to_load_it_and_names_no_folder(name, stage_settings, monkeypatch):
    Path("client").mkdir()
    tiny.write_rows(Path("client/rows.jsonl"), tiny.pairs(30))
    given = {"model_name_or_path": architectures.save_model(name, "model"), "data_path": ["client/rows.jsonl"]}
    start(**stage_settings("reward") | given, max_steps=1, output_dir="run")
    monkeypatch.chdir("model")  # from here, the data's path could be a Hub name
    export("../run", "PATH")
    text = card_of("PATH")[1]
    assert "Data: `rows.jsonl`" in text
    assert "client" not in text + Path("PATH/d3rlhf_export.json").read_text()
    if "`AutoModelForSequenceClassification`" in text:
        model = transformers.AutoModelForSequenceClassification.from_pretrained("PATH")
    else:
        Path("load.py").write_text(text.split("```")[1].removeprefix("python"))
        model = runpy.run_path("load.py")["model"]
    assert torch.equal(model.score.weight, weights("../run")["score.weight"])


def test_a_classifier_from_elsewhere_gets_no_template(model_folder):
    export(model_folder("gpt2", True))
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template is None


@pytest.mark.slow
def test_the_chain_goes_through_an_export_and_ends_at_a_replaced_model(stage_settings):
    settings = stage_settings("sft") | {"max_steps": 1, "data_path": [tiny.write_rows(Path(HOSTILE), tiny.pairs(57))]}
    start(**settings, output_dir="sft", system_prompt="See https://me:secret@example.com")
    export("sft", "first")
    assert SeenPrompts.of("first").hashes.tolist() == SeenPrompts.of("sft").hashes.tolist()
    start(**settings | {"stage": "dpo", "model_name_or_path": "first"}, output_dir="dpo", beta=0.25)
    shutil.rmtree("sft")
    export("dpo", "<b>")
    assert stages_of("<b>") == ["Supervised fine-tuning", "DPO"]
    text = card_of("<b>")[1]
    assert "beta: 0.25" in text
    assert "secret" not in text
    page = MarkdownIt().render(text)
    assert "<code>a`` &lt;img src=x&gt; [b](c) *d*\\n# e.jsonl</code>" in page
    assert "<b>" not in page
    assert_publishable("<b>")

    export("dpo", "first", "--overwrite", status=2)
    export(settings["model_name_or_path"], "first", "--overwrite")
    export("dpo")
    assert stages_of() == ["DPO"]
    assert "replaced since" in card_of()[1]


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3"])
def test_a_multimodal_checkpoint_stays_whole(name):
    architectures.save_model(name, "model")
    export("model")
    torch.testing.assert_close(weights("out"), weights("model"), atol=0, rtol=0)
    assert all(Path("out", file).is_file() for file in architectures.ARCHITECTURES[name].processor_files)


@pytest.mark.slow
def test_an_adapter_is_merged_in_the_precision_of_its_run(stage_settings, model_folder):
    export(model_folder("qwen2"), "base", "--dtype", "bf16")
    lora = {"max_steps": 2, "lora_dim": 2, "only_optimize_lora": True}
    start(**stage_settings("sft") | lora | {"model_name_or_path": "base"}, output_dir="sft", save_adapter_only=True)
    start(**stage_settings("dpo") | lora | {"model_name_or_path": "sft"}, output_dir="dpo")
    export("dpo/adapter")
    torch.testing.assert_close(weights("out"), weights("dpo"), atol=1e-6, rtol=0)
    assert stages_of() == ["Supervised fine-tuning", "DPO"]
    assert "    lora_learning_rate: 0.001\n" in card_of()[1]
    assert_publishable()
    export("sft", "out.gguf", "--format", "gguf")
    shutil.copytree("sft/adapter", "copy")
    export("copy", "base", "--overwrite", status=2)
    export("copy", "copied")
    assert stages_of("copied") == ["A LoRA adapter, whose run's folder was not found"]

    start(**stage_settings("reward") | lora | {"model_name_or_path": "sft"}, output_dir="reward")
    export("reward/adapter", "scorer")
    ours, theirs = (tiny.load_scalar_model(folder) for folder in ("scorer", "reward"))
    assert float(ours.offset) == float(theirs.offset) != 0
    assert float(ours.logit_scale) == float(theirs.logit_scale) != 1
    assert f"times {float(theirs.logit_scale):.6g}, is the log-odds" in card_of("scorer")[1]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_hub_names_go_into_the_front_matter():
    release.unpack()
    path = Path("finished/lora/config.yaml")
    named = {"model_name_or_path": "some/base", "data_path": ["some/rows:en@train", "/data/rows.jsonl", "mkqa-Chinese"]}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | named))
    export("finished/lora")
    rates = [line.strip() for line in card_of()[1].splitlines() if "learning_rate" in line]
    assert rates == ["lora_learning_rate: 0.01"]  # its learning_rate trained nothing
    assert card_of()[0]["base_model"] == "some/base"
    assert card_of()[0]["datasets"] == ["some/rows", "apple/mkqa"]


@pytest.mark.parametrize("name", ["/home/me/a.csv", "~/x/a.csv", "https://me:pw@example.com/x/a.csv?sig=a/b@c#d"])
def test_only_the_last_part_of_a_path_or_url_is_shown(name):
    assert public_name(name) == "a.csv"


def test_the_precision_is_kept_unless_another_is_asked_for(capsys):
    model = architectures.make_model("llama").bfloat16()
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained("model")
    architectures.make_tokenizer().save_pretrained("model")
    for output, flags, dtype in (("kept", [], torch.bfloat16), ("wide", ["--dtype", "fp32"], torch.float32)):
        export("model", output, *flags)
        assert {weight.dtype for weight in weights(output).values()} == {dtype}
    export("model", "out", "--dtype", "fp16", status=2)
    assert "not finite" in capsys.readouterr().err


def test_only_an_earlier_export_is_replaced_and_only_when_asked(model_folder):
    shutil.copytree(model_folder("qwen2"), "model")
    shutil.copytree(model_folder("gpt2"), "other")
    Path("link").symlink_to("model")
    export("model")
    Path("out/notes.txt").write_text("mine")
    before = release.contents(".")
    export("other", status=2)
    for model, output in (("model", "link"), ("model", "other"), ("out", "out"), ("model", "out/notes.txt")):
        export(model, output, "--overwrite", status=2)
    assert release.contents(".") == before
    export(model_folder("gpt2", True), "out", "--overwrite")
    listed = json.loads(Path("out/d3rlhf_export.json").read_text())["files"]
    assert {path.name for path in Path("out").iterdir()} == {*listed, "notes.txt"}
    assert "generation_config.json" not in listed


@pytest.mark.parametrize(("kind", "output"), [("merged", "deep/out"), ("gguf", "deep/out.gguf")])
def test_a_failure_leaves_what_was_there(model_folder, monkeypatch, capsys, kind, output):
    def on_a_full_disk(*_):
        raise OSError(28, "No space left on device")

    def fail(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(run.Card, "markdown", on_a_full_disk)  # the card is written after the weights
            export(model_folder("gpt2"), output, "--format", kind, *flags, status=2)
        assert "No space left" in capsys.readouterr().err

    fail()
    assert not list(Path("deep").iterdir())
    export(model_folder("qwen2"), output, "--format", kind)
    before = release.contents("deep")
    export(model_folder("gpt2"), output, "--format", kind, status=2)
    fail("--overwrite")
    assert release.contents("deep") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--output PATH"),
        (["--output", "a.gguf"], "Add --format gguf"),
        (["--output", "a", "--format", "gguf"], "must end in .gguf"),
        (["nowhere/a/b", "--output", "a"], "does not exist"),
    ],
)
def test_bad_arguments(flags, message, capsys):
    assert main(["export", *flags]) == 2
    assert message in capsys.readouterr().err
