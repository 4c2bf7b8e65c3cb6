"""Where a command's settings come from."""

import pytest
from runs import ROOT, flags, weights
from torch.testing import assert_close

from training import PPOConfig, RewardConfig, SFTConfig, TrainConfig
from training.cli import main
from training.cli.settings import resolve


def test_flags_beat_yaml_which_beats_the_examples_settings_and_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text("learning_rate: 3e-4\nseed: 5\ndata_split: [1, 2, 3]\n")
    config = resolve(SFTConfig, [tmp_path / "a.yaml"], {"seed": "6"})
    assert (config.learning_rate, config.seed, config.data_split) == (3e-4, 6, "1,2,3")
    assert config.model_name_or_path == "distilbert/distilgpt2"
    assert resolve(TrainConfig, [], {"data_path": ["mine.jsonl"]}) == TrainConfig(data_path=["mine.jsonl"])


@pytest.mark.parametrize(("stage", "kind"), [(1, SFTConfig), (2, RewardConfig), (3, PPOConfig)])
def test_the_shipped_yaml_files_differ_from_the_bare_commands_only_by_d3(stage, kind):
    order = {"data_order": "d3"} if stage == 2 else {}
    assert resolve(kind, [ROOT / f"launch/stage{stage}.yaml"], {}) == resolve(kind, [], order)


def test_config_yaml_repeats_the_run_from_another_folder(model_folder, data_file, tmp_path, monkeypatch):
    settings = flags(model_name_or_path=model_folder("opt"), data_path="pairs.jsonl", learning_rate=1e-2, max_steps=2)
    assert main(["sft", *settings, "--output_dir", "first"]) == 0
    monkeypatch.chdir(tmp_path / "first")
    assert main(["sft", "--config", "config.yaml"]) == 2
    assert main(["sft", "--config", "config.yaml", "--output_dir", "../second"]) == 0
    assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=0, rtol=0)
