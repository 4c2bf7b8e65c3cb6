import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from data_utils.batching import TokenRow, last_token, pack, predicting
from training.models import heads
from training.objectives.reward import PairwiseObjective

every_layout = pytest.mark.parametrize("layout", [*tiny.PACKED_LAYOUTS, "granite", *tiny.PADDED_LAYOUTS])
PROMPT = tiny.random_ids(12, 0)
GROUPS = [
    [tiny.random_ids(2, 1)],
    [torch.cat([PROMPT, tiny.random_ids(length, length)]) for length in (3, 40)],
    [tiny.random_ids(12, 2)],
    [PROMPT[:5], PROMPT[:9]],
]
SEQUENCES = [ids for group in GROUPS for ids in group]


def assert_same_gradients(ours, plain):
    for (name, mine), theirs in zip(ours.named_parameters(), plain.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad, atol=1e-5, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}")


@every_layout
def test_the_self_check_picks_the_path_and_says_so(layout, model_folder, caplog):
    assert tiny.load_language_model(model_folder(layout)).packed == (layout not in tiny.PADDED_LAYOUTS)
    assert ("slower padded path" in caplog.text) == (layout in tiny.PADDED_LAYOUTS)


@every_layout
def test_log_probs_entropy_and_gradients_equal_the_plain_pass_on_each_row_alone(layout, model_folder, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 7 * 400)
    model = tiny.load_language_model(model_folder(layout))
    batch = pack([[predicting(ids, torch.arange(1, len(ids))) for ids in group] for group in GROUPS])
    targets = torch.cat([ids[1:] for ids in SEQUENCES])
    log_probs, entropy, _ = model(batch, targets, 0.6, True)

    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    logits = torch.cat([plain(ids[None], use_cache=False).logits[0, :-1] for ids in SEQUENCES])
    expected = torch.distributions.Categorical(logits=logits / 0.6)
    assert_close(log_probs, expected.log_prob(targets), atol=1e-5, rtol=0)
    assert_close(entropy, expected.entropy(), atol=1e-5, rtol=0)
    weights = torch.linspace(-1, 2, len(targets))
    (log_probs * weights).mean().backward()
    (expected.log_prob(targets) * weights).mean().backward()
    assert_same_gradients(model.transformer, plain)


@pytest.mark.parametrize("layout", [*tiny.PACKED_LAYOUTS, "bloom", "mistral_window"])
def test_scores_values_and_gradients_equal_the_plain_pass_on_each_row_alone(layout, model_folder):
    folder = model_folder(layout, classifier=True)
    model, plain = (
        tiny.load_scalar_model(folder),
        transformers.AutoModelForSequenceClassification.from_pretrained(folder),
    )
    scores = model(pack([[last_token(ids) for ids in group] for group in GROUPS]))
    expected = torch.cat([plain(ids[None]).logits[0] for ids in SEQUENCES])
    assert_close(scores, expected, atol=1e-5, rtol=0)
    scores.square().mean().backward()
    expected.square().mean().backward()
    assert_same_gradients(model.transformer, plain)

    values = model(pack([[TokenRow(ids, torch.arange(len(ids))) for ids in group] for group in GROUPS]))
    alone = [plain.score(plain.base_model(ids[None]).last_hidden_state)[0, :, 0] for ids in SEQUENCES]
    assert_close(values, torch.cat(alone), atol=1e-5, rtol=0)


def test_a_pair_computes_its_prompt_once_and_no_padding(model_folder):
    model, seen = tiny.load_scalar_model(model_folder("llama", classifier=True)), []
    model.transformer.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    PairwiseObjective().sums(model, [dict(zip(("chosen", "rejected"), GROUPS[1], strict=True))])
    assert seen == [(1, 12 + 3 + 40)]


def test_a_padded_pass_computes_no_logits_where_none_are_wanted(model_folder):
    model = tiny.load_language_model(model_folder("bloom"))
    batch = pack([[last_token(ids) for ids in group] for group in GROUPS])
    with torch.no_grad(), tiny.counting_flops() as body:
        model.wanted_hidden(batch)
    with torch.no_grad(), tiny.counting_flops() as whole:
        model(batch, tiny.random_ids(len(SEQUENCES), 0))
    assert whole.get_total_flops() - body.get_total_flops() == 2 * len(SEQUENCES) * model.head.weight.numel()
