import itertools

import numpy as np
import pytest
import torch
from torch import nn

from d3 import D3Config, D3Scheduler, greedy_insertion_order, random_swap_order, row_sum_order, violation_cost
from d3.influence import layer_fisher_diagonal
from d3.probe import Probe
from d3.sketch import Sketch
from d3.solvers import balanced_order, cyclic_share, swap_change

GAMMA = 0.1


def quadratics(count, dim, diagonal=False, seed=0):
    """Batch j's loss is b.x + x.Hx / 2, so at x = 0 its gradient is b and its Hessian H."""
    generator = torch.Generator().manual_seed(seed)
    roots = torch.randn(count, dim, dim, generator=generator, dtype=torch.float64)
    hessians = roots @ roots.mT / dim
    gradients = torch.randn(count, dim, generator=generator, dtype=torch.float64)
    return gradients, hessians.diagonal(dim1=1, dim2=2).diag_embed() if diagonal else hessians


def solved(gradients, hessians, **settings):
    model = nn.ParameterList([torch.zeros_like(gradients[0])])
    scheduler = D3Scheduler(
        model,
        lambda j: gradients[j] @ model[0] + model[0] @ hessians[j] @ model[0] / 2,
        D3Config(gamma=GAMMA, **settings),
    )
    return scheduler.solve(range(len(gradients)))


def closed_form(gradients, hessians):
    influence = -GAMMA * gradients @ gradients.T + GAMMA**2 / 2 * torch.einsum(
        "ia,jab,ib->ij", gradients, hessians, gradients
    )
    return (influence.T - influence).numpy()


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_the_oracle_equals_the_closed_form():
    problem = quadratics(6, 10)
    assert error(solved(*problem, estimator="oracle").advantage, closed_form(*problem)) < 1e-12


@pytest.mark.parametrize("estimator", ["oracle", "hutchinson", "directional"])
def test_the_step_that_harms_the_other_less_comes_first(estimator):
    # A step on batch 0 raises the loss of batch 1 by 9 gamma^2 / 2, and the other way round by gamma^2 / 2.
    gradients = torch.tensor([[3.0, 0], [0, 1]], dtype=torch.float64)
    window = solved(gradients, torch.eye(2, dtype=torch.float64).expand(2, 2, 2), estimator=estimator)
    assert window.advantage[1, 0] == -window.advantage[0, 1] == pytest.approx(4 * GAMMA**2)
    assert (window.order, window.cost_before, window.cost_after) == ([1, 0], pytest.approx(4 * GAMMA**2), 0)


@pytest.mark.slow
def test_hutchinson_converges_to_the_exact_diagonal_as_probes_and_k_grow():
    gradients, hessians = quadratics(5, 40)
    exact = closed_form(*quadratics(5, 40, diagonal=True))

    def mean_error(probes, k):
        windows = (solved(gradients, hessians, probes=probes, sketch_dim=k, seed=seed) for seed in range(3))
        return np.mean([error(window.advantage, exact) for window in windows])

    few, some, many = (mean_error(probes, 20_000) for probes in (1, 8, 64))
    assert many < some / 2 < few / 4  # each is 1 / sqrt(8) of the last, in expectation
    assert mean_error(64, 4) > mean_error(64, 40) > many


def test_on_diagonal_quadratics_one_probe_gives_the_oracle():
    problem = quadratics(5, 12, diagonal=True)
    assert error(solved(*problem, sketch_dim=2**20).advantage, solved(*problem, estimator="oracle").advantage) < 1e-8


def test_with_one_hessian_the_directional_estimate_is_the_oracle_and_has_no_cycles():
    gradients, hessians = quadratics(6, 10)
    shared = hessians[:1].expand_as(hessians)
    window = solved(gradients, shared, estimator="directional")
    assert error(window.advantage, closed_form(gradients, shared)) < 1e-8
    assert (window.cyclic_share, window.cost_after) == (0, 0)


def test_the_first_order_variant_keeps_the_order():
    window = solved(*quadratics(6, 10), estimator="first_order")
    assert (window.order, window.advantage.any()) == (list(range(6)), False)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["fisher", "layer_fisher"])
def test_the_fisher_variants_square_each_examples_gradient(estimator):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 1, bias=False)).double()
    batches = torch.randn(4, 5, 3, dtype=torch.float64)

    def gradient(row):
        return torch.cat([each.flatten() for each in torch.autograd.grad(model(row).square(), model.parameters())])

    by_example = torch.stack([torch.stack([gradient(row) for row in batch]) for batch in batches])
    influence = GAMMA**2 / 2 * by_example.mean(dim=1).square() @ by_example.square().mean(dim=1).T
    size = 1 if estimator == "fisher" else 3
    config = D3Config(estimator=estimator, sketch_dim=2**20, gamma=GAMMA)
    scheduler = D3Scheduler(
        model, lambda batch: ((model(part).square().sum(), len(part)) for part in batch.split(size)), config
    )
    assert error(scheduler.solve(batches).advantage, (influence.T - influence).numpy()) < 1e-10


def test_layer_hooks_survive_an_in_place_activation():
    model, rows = nn.Sequential(nn.Linear(3, 8), nn.ReLU()), torch.randn(2, 4, 3)
    probe = Probe(model, lambda batch: model(batch).sum())
    expected = layer_fisher_diagonal(probe, rows)[2][0]
    model[1].inplace = True
    assert layer_fisher_diagonal(probe, rows)[2][0].equal(expected)


def test_layer_hooks_read_gpt2s_transposed_layers():
    from transformers.pytorch_utils import Conv1D

    layer, rows = Conv1D(2, 3), torch.randn(4, 3)
    _, _, (diagonal, _) = layer_fisher_diagonal(Probe(layer, lambda batch: [(layer(batch).sum(), 4)]), rows)
    torch.testing.assert_close(diagonal, rows.square().mean(dim=0)[:, None].expand(3, 2))


def test_a_sketch_is_seeded_and_keeps_inner_products_across_tensors_and_chunks():
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    piece = torch.rand(2**20, generator=generator)
    # The same numbers in other places: a table that was reused as it is would take them for equal.
    first, second = [torch.cat([piece, 0 * piece]), piece], [torch.cat([0 * piece, piece]), piece / 2]
    sketches = [Sketch(3500, seed, cpu) for seed in range(8)]
    products = [float(sketch(first) @ sketch(second) / piece.square().sum()) for sketch in sketches]
    assert products == pytest.approx([0.5] * 8, abs=4 * 1.7 / 3500**0.5)
    assert len(set(products)) == 8
    assert Sketch(3500, 0, cpu)(first).equal(sketches[0](first))


def antisymmetric(size, seed):
    noise = np.random.default_rng(seed).normal(size=(size, size))
    return noise - noise.T


def test_cost_and_cycles_on_a_worked_example():
    advantage = np.array([[0, 1, -4], [-1, 0, 2], [4, -2, 0]])
    assert [violation_cost(advantage, order) for order in ([0, 1, 2], [1, 2, 0], [2, 1, 0])] == [4, 1, 3]
    assert (cyclic_share(advantage), cyclic_share(np.triu(np.ones((3, 3)), 1))) == (1, 0)
    assert row_sum_order(advantage) == [2, 1, 0]
    assert random_swap_order(advantage) in ([1, 2, 0], [2, 0, 1])  # the two orders that no swap improves


def test_a_swaps_incremental_cost_is_the_whole_difference():
    advantage, order = antisymmetric(9, 0), np.random.default_rng(0).permutation(9)
    for early, late in itertools.combinations(range(9), 2):
        swapped = order.copy()
        swapped[[early, late]] = order[[late, early]]
        difference = violation_cost(advantage, swapped) - violation_cost(advantage, order)
        assert swap_change(advantage, order, early, late) == pytest.approx(difference)


@pytest.mark.parametrize("size", [1, 2, 5, 8, 60])
def test_rsr_is_never_worse_than_row_sums_and_near_brute_force(size):
    gaps = []
    for seed in range(10):
        advantage = antisymmetric(size, seed)
        orders = [solve(advantage) for solve in (random_swap_order, row_sum_order, greedy_insertion_order)]
        assert all(sorted(order) == list(range(size)) for order in orders)
        refined, start, inserted = (violation_cost(advantage, order) for order in orders)
        assert refined <= start
        assert inserted <= violation_cost(advantage, range(size))
        if 1 < size <= 8:
            every, wishes = np.array(list(itertools.permutations(range(size)))), np.maximum(advantage, 0)
            best = sum(
                wishes[every[:, late], every[:, early]] for early, late in itertools.combinations(range(size), 2)
            ).min()
            gaps.append((refined - best) / wishes.sum())
    # As shares of all the preferences' weight, of which a random order violates half. Swaps have local optima:
    # over 200 other matrices, the worst gap was 0.19 at size 5 and 0.12 at size 8.
    assert max(gaps, default=0) < 0.2
    assert sum(gaps) / 10 < 0.03


@pytest.mark.parametrize("solve", [row_sum_order, greedy_insertion_order, random_swap_order])
def test_every_solver_finds_a_plain_sort_and_refuses_nan(solve):
    merit = np.random.default_rng(0).normal(size=12)
    assert solve(merit[:, None] - merit) == np.argsort(-merit).tolist()
    with pytest.raises(ValueError, match="square and finite"):
        solve(np.full((2, 2), np.nan))


def test_the_balanced_order_interleaves_domains_and_follows_s_inside_each():
    domains = np.repeat(np.arange(3), 8)
    merit = np.random.default_rng(0).normal(size=24)
    order = balanced_order(np.eye(3)[domains], merit[:, None] - merit, np.ones(24))
    counts = np.cumsum(np.eye(3)[domains[order]], axis=0)
    assert np.ptp(counts, axis=1).max() <= 2
    for domain in range(3):
        assert (np.diff(merit[order][domains[order] == domain]) < 0).all()


def test_the_balanced_order_puts_batches_with_few_tokens_or_long_gradients_last():
    no_advantage, sizes = np.zeros((4, 4)), np.array([1.0, 4, 2, 3])
    assert balanced_order(np.eye(4), no_advantage, sizes) == [1, 3, 2, 0]
    assert balanced_order(np.diag(sizes), no_advantage, np.ones(4)) == [0, 2, 3, 1]
