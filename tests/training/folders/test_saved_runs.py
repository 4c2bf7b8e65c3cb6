"""What a model's folder says about the run that made it."""

import pytest

from training.errors import UserError
from training.evaluation.defaults import eval_settings
from training.folders.saved_runs import saved_run


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.yaml").write_text("optimizer: adam\n")
    return tmp_path


def test_a_model_with_another_tools_config_and_summary_can_be_evaluated(model):
    (model / "summary.json").write_text('{"loss": 0.5}')
    given = {"model_name_or_path": str(model), "baseline_model_name_or_path": "b", "reward_model_name_or_path": "r"}
    config, provenance = eval_settings(given)
    assert (config.model_name_or_path, provenance.answer_limit) == (str(model), None)


@pytest.mark.parametrize("content", ['{"format_version": 1, "da', "[]", '{"format_version": 1, "data": 3}'])
def test_a_damaged_summary_is_named(model, content):
    (model / "summary.json").write_text(content)
    with pytest.raises(UserError, match=r"summary\.json is damaged\. Restore"):
        saved_run(str(model)).data()
