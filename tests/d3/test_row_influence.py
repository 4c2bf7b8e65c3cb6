"""The parts of the row scheduler, on made-up sketches."""

import json
import math
import random

import pytest
import torch
from torch.testing import assert_close

from d3.rows.calibration import temperature_scaling
from d3.rows.forecast import Forecast, excess_conflict
from d3.rows.graph import Direction, has_clear_majority, veto_thresholds
from d3.rows.schedule import RowSchedule, catch_up_steps
from d3.rows.sketches import Projection, Whitener, coherence, moments_of, unit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cosine(steps):
    return [(1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def plan_of(rows, size, epochs, draw):
    orders = [draw.sample(range(rows), rows) for _ in range(epochs)]
    return [order[start : start + size] for order in orders for start in range(0, rows, size)]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_is_put_off_each_epoch_trains_each_row_once_and_a_resumed_schedule_is_the_same(seed):
    draw = random.Random(seed)
    rows, size, epochs = draw.randint(1, 300), draw.randint(1, 9), draw.randint(1, 3)
    plan = plan_of(rows, size, epochs, draw)
    per_epoch = len(plan) // epochs
    plan = plan[: draw.choice((len(plan), draw.randint(1, len(plan))))]
    catch_ups = catch_up_steps(plan, draw.choice((cosine(len(plan)), [1] * len(plan), [0] * len(plan))), 1)
    stretch, bad = draw.randint(1, 8), [draw.random() - 0.5 for _ in range(rows)]

    def trained(stop):
        schedule, found = RowSchedule(plan, catch_ups, stretch), []
        for at in range(len(plan)):
            if at == stop:
                state, schedule = json.dumps(schedule.state_dict()), RowSchedule(plan, catch_ups, stretch)
                schedule.load_state_dict(json.loads(state))
            step = schedule.next_step(lambda upcoming: [bad[row] - len(upcoming) % 2 / 9 for row in upcoming])
            assert step.rows
            vetoed = [] if step.catches_up else [row for row in step.rows if row % 5 == 0]
            schedule.put_off(vetoed)
            found.append([row for row in step.rows if row not in vetoed])
        return found

    steps = trained(None)
    for start in range(0, len(plan), per_epoch):
        own, planned = (
            sorted(row for step in each[start : start + per_epoch] for row in step) for each in (steps, plan)
        )
        assert own == planned
    assert trained(draw.randrange(len(plan))) == steps


def test_rows_wait_for_a_rate_that_has_vanished_and_without_one_share_single_steps():
    plan = plan_of(100, 1, 2, random.Random(0))
    assert catch_up_steps(plan, cosine(200), 40) == {99: 1, 59: 1, 19: 1} | {182 + at: 18 - at for at in range(18)}
    warming_up = [step / 100 for step in range(100)]
    assert catch_up_steps(plan[:100], warming_up, 50) == {99: 1, 49: 1}


def test_a_sketch_is_the_gradient_of_a_linear_map_on_whitened_tokens_however_they_were_mixed():
    tokens, mixing = torch.randn(2, 4000, 6), torch.randn(2, 6, 6) / 3 + 2 * torch.eye(6)
    mixed = tokens @ mixing + torch.tensor([50.0, 0])[:, None, None]
    plain, ours = (Whitener(moments_of(each)).sketches(each, [100] * 40) for each in (tokens, mixed))
    assert_close(ours @ ours.T, plain @ plain.T, atol=2, rtol=0.02)
    weight = torch.zeros(6, 6, requires_grad=True)
    (unit(tokens[0, :100]) @ weight.T).backward(unit(tokens[1, :100]))
    assert torch.cosine_similarity(plain[0], weight.grad.flatten(), dim=0) > 0.98


def test_a_projection_keeps_angles_and_follows_from_its_seed():
    first = torch.randn(50, 2000)
    vectors = torch.cat([first, first + torch.randn(50, 2000)])
    assert_close(projected := Projection(200, 1)(vectors), Projection(200, 1)(vectors), atol=0, rtol=0)
    assert float(torch.cosine_similarity(*projected.split(50)).mean()) == pytest.approx(0.5**0.5, abs=0.02)


def test_a_row_that_repeats_itself_is_coherent_and_a_long_one_is_not():
    tokens = torch.randn(2, 1000, 20)
    tokens[:, :30] = tokens[:, :3].repeat(1, 10, 1)
    counts = [30, 30, 940]
    loop, *others = coherence(Whitener(moments_of(tokens)).sketches(tokens, counts), torch.tensor(counts))
    assert loop > 0.15 > 0.02 > max(others)


def test_conflict_is_the_row_sum_of_the_graph_and_a_long_gradient_gets_one_vote():
    sketches = torch.randn(40, 16) + 1.5
    sketches[:8] *= -100
    direction = Direction.of(sketches)
    rows = unit(sketches * direction.scales)
    graph = (rows @ rows.T).fill_diagonal_(0)
    conflict = direction.conflict(sketches, are_included=True)
    assert_close(conflict * (rows.sum(dim=0) - rows).norm(dim=1), -graph.sum(dim=1))
    assert (conflict > 0).tolist() == [True] * 8 + [False] * 32


def test_a_majority_for_length_alone_is_none():
    longer = torch.where(torch.rand(500) < 0.75, 1, -1)
    assert not has_clear_majority(-longer.float(), longer, had_one=False)
    assert not has_clear_majority(-longer.float(), -longer, had_one=False)
    longer = torch.where(torch.rand(500) < 0.5, 1, -1)
    assert has_clear_majority(torch.rand(500) - 0.75, longer, had_one=False)
    assert not has_clear_majority(torch.rand(500) - 0.5, longer, had_one=False)


def test_vetoes_leave_the_longer_answer_winning_as_often_as_before():
    longer = torch.where(torch.rand(2000) < 0.6, 1, -1)
    conflict = torch.randn(2000) - 0.5 * longer - 0.3
    kept = conflict <= torch.tensor(veto_thresholds(conflict, longer, 0.1))[1 + longer]
    assert float(kept.float().mean()) == pytest.approx(0.9, abs=0.02)
    assert float(longer[kept].float().mean()) == pytest.approx(float(longer.float().mean()), abs=0.01)


def test_the_forecast_knows_its_own_error():
    features, values = unit(torch.randn(30, 8)), torch.randn(30)
    others = [[row for row in range(30) if row != left_out] for left_out in range(30)]
    errors = [Forecast.of(features[rows], values[rows])(features[at]) - values[at] for at, rows in enumerate(others)]
    assert_close(Forecast.of(features, values).error, torch.stack(errors).square().mean().sqrt())


def test_only_a_forecast_with_skill_and_a_reliable_target_moves_rows():
    is_off = torch.rand(400) < 0.6
    features = unit(torch.randn(400, 64) + 4 * torch.eye(64)[is_off.long()])
    conflict = 0.02 * torch.randn(400) - 0.2 * ~is_off
    forecast = Forecast.of(features[:200], conflict[:200])
    assert ((excess_conflict(forecast, features[200:], torch.zeros(200), 1.0) > 0) == is_off[200:]).float().mean() > 0.9
    assert excess_conflict(forecast, features[200:], torch.zeros(200), 0.1).max() < 0
    by_kind = excess_conflict(forecast, features[200:], is_off[200:], 1.0) > 0  # as if those were KTO's bad answers
    assert abs(by_kind[is_off[200:]].float().mean() - by_kind[~is_off[200:]].float().mean()) < 0.02
    window, target = torch.randn(400, 500), torch.randn(16, 500)
    assert Direction.of(window, target).reliability(window, target) < 0.3
    window[:200, :50] += 1
    target[:, :50] += 1
    assert Direction.of(window, target).reliability(window, target) > 0.7


def test_temperature_scaling_finds_how_much_too_sure_a_model_is():
    log_odds = 2 * torch.randn(4000)
    labelled = log_odds * torch.where(torch.rand(4000) < log_odds.sigmoid(), 1, -1)
    assert temperature_scaling(4 * labelled) == pytest.approx(0.25, rel=0.1)
    assert temperature_scaling(labelled / 2) == temperature_scaling(torch.zeros(0)) == 1
