"""Fitting a kernel to each kind of data."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext as mno
from few_run_cases import X, error, kernel, tasks, wave, waves
from mno_ext.models.kernel import covariance
from mno_ext.training import FitWarning, fit_with_history
from mno_ext.training.folds import make_folds
from mno_ext.training.kernel.features import Group
from mno_ext.training.kernel.members import Fold, left_out
from mno_ext.training.kernel.prior import Prior
from mno_ext.training.kernel.tuning import Solved, misfit

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
POINT = torch.zeros(1, 1)


def random(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.booleans(), st.integers(0, 1000))
def test_the_likelihood_has_the_gradient_of_the_models_own_kernel(is_product, seed):
    groups = [Group("number", slice(0, 1), 1.0), Group("field", slice(1, 4), 0.0, random(1, 3))]
    prior = Prior.of(groups, is_product, 2 - is_product)
    z, y = 2 * random(seed, 12, 4) - 1, random(seed + 1, 12, 3)
    vector = prior.settings(random(seed, prior.design.shape[1]) - 0.5).requires_grad_()
    matrix = covariance.kernel(z, z, vector, prior.factors) + vector[-1].exp() * torch.eye(12)
    contrasts = torch.linalg.svd(torch.ones(1, 12).double()).Vh[1:]
    inner, values = contrasts @ matrix @ contrasts.T, contrasts @ y
    expected = (11 * (values * torch.linalg.solve(inner, values)).sum().log() + inner.logdet()) / 2
    found = misfit(z, y, vector.detach(), prior.factors)[1]
    assert torch.allclose(found, torch.autograd.grad(expected, vector)[0], atol=1e-3, rtol=1e-3)


def test_left_out_errors_equal_those_of_fitting_again():
    z, y, prior = random(0, 10, 1), random(1, 10, 2), Prior.of([Group("number", slice(0, 1))])
    vector, blocks = prior.settings(prior.usual()), torch.tensor([0, 0, 0, 1, 2, 3, 3, 4, 5, 6])

    def solved(rows):
        return Solved.of(covariance.gram(z[rows], z[rows], vector, prior.factors), vector[-1])

    whole, rows = solved(slice(None)), torch.arange(10)
    errors, _ = left_out(whole.precision, whole.weights(y)[0], Fold(rows, rows, blocks))
    for block in range(7):
        kept = blocks != block
        theta, mean = solved(kept).weights(y[kept])
        predicted = covariance.gram(z[~kept], z[kept], vector, prior.factors) @ theta + mean
        assert torch.allclose(errors[~kept], y[~kept] - predicted, atol=1e-6)


def test_a_power_law_over_decades_is_learned_from_a_table():
    def table(count, seed):
        alpha = 10 ** (2 * random(seed, count, 4))
        y = alpha[:, :1] ** 2 / alpha[:, 1:2] / (1 + alpha[:, 2:3] / alpha[:, 3:])
        return mno.Dataset(alpha=alpha, x=POINT, y=y)

    model, test = kernel(table(30, 0), steps=150), table(100, 1)
    assert model.scaling.output_kinds() == ["log"]
    assert (mno.predict(model, test) / test.y).log().abs().median() < 0.02


def test_noise_is_learned_and_not_repeated():
    clean = waves(60)
    noisy = mno.Dataset(alpha=clean.alpha, x=X, y=clean.y + 0.2 * (random(0, 60, 21) - 0.5))
    assert error(kernel(noisy), clean) < 0.5 * float((noisy.y - clean.y).norm() / clean.y.norm())


def test_labels_functions_and_channels_with_a_constant_one():
    def data(count, seed):
        alpha, weights = tasks(count, seed, 1), random(seed + 9, count, 2) - 0.5
        label = torch.eye(2).double()[torch.arange(count) % 2]
        u = weights @ torch.stack([(3 * X[:, 0]).sin(), X[:, 0]])
        first = u.cumsum(1) * alpha + label[:, :1]
        y = torch.stack([first, (-3 * alpha * X.T).exp() * X.T, torch.full_like(first, 7)], -1)
        schema = mno.Schema(
            alpha=["k", mno.Quantity("kind", labels=["a", "b"])],
            u=[mno.Quantity("load", sensors={"x": X[:, 0]})],
            x=["x"],
            y=["sum", "c", "seven"],
        )
        return mno.Dataset(alpha=torch.cat([alpha, label], 1), u=u, x=X, y=y, schema=schema)

    model, test = kernel(data(40, 0), steps=100), data(20, 1)
    found = mno.predict(model, test)
    assert ((found - test.y).norm(dim=1) / test.y.norm(dim=1)).mean(0).max() < 0.01
    assert found[..., 1].min() >= 0 and (found[..., 2] - 7).abs().max() < 1e-9


@pytest.mark.parametrize("layout", ["masked", "own points", "moving"])
def test_runs_need_not_share_their_points(layout):
    def data(count, seed):
        alpha, mask = tasks(count, seed), None
        x = {
            "masked": X,
            "own points": random(seed + 5, count, 40, 1),
            "moving": X * alpha[:, None, :1],
        }[layout]
        y = wave(alpha, x)
        if layout == "masked":
            mask = random(seed + 5, count, len(X)) > 0.2
            y = y.where(mask, torch.nan)
        return mno.Dataset(alpha=alpha, x=x, y=y, mask=mask)

    model, history = fit_with_history(data(30, 0), "kernel", steps=20, progress=False)
    assert model.trunk.is_moving == (layout == "moving") and error(model, data(10, 1)) < 0.02
    assert (history.out_of_fold.y[..., 0] - data(30, 0).y).nan_to_num().abs().mean() < 0.02


def test_what_a_kernel_cannot_do_is_refused():
    alpha, x = tasks(30), random(0, 30, 2, 1)
    with pytest.raises(ValueError, match="only 2 points of its own"):
        kernel(mno.Dataset(alpha=alpha, x=x, y=wave(alpha, x)))
    with pytest.raises(ValueError, match="loss is for networks"):
        kernel(waves(10), loss=torch.nn.functional.l1_loss)
    with pytest.raises(ValueError, match="too few tasks to calibrate"):
        kernel(waves(10), coverage=0.9)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_fewest_runs_give_a_model(count):
    assert mno.predict(kernel(waves(count)), waves(4, 1)).isfinite().all()


def test_folds_share_no_task_and_no_input_with_their_training():
    y = torch.zeros(12, 10, 3)
    data = mno.Dataset(alpha=tasks(12), u=random(0, 1, 10, 4), x=X[:3], y=y)
    folds = make_folds(data, seed=0)
    assert len(folds) == 5
    for fold in folds:
        for ids in (data.task_ids(), data.input_ids()):
            assert not torch.isin(ids[fold.validation], ids[fold.train]).any()


def test_the_reported_error_is_honest_over_many_seeds():
    """Eight parameters of which six are idle, and few noisy runs, invite overfitted settings."""

    def table(count, seed):
        alpha = tasks(count, seed, 8)
        y = (3 * alpha[:, :1]).sin() + alpha[:, 1:2] + 0.3 * random(seed + 500, count, 1)
        return mno.Dataset(alpha=alpha, x=POINT, y=y)

    reported, true = [], []
    for seed in range(6):
        data, test = table(24, seed), table(200, 100 + seed)
        model, history = fit_with_history(
            data, "kernel", steps=40, seed=seed, progress=False, output_scale="linear"
        )
        reported.append((history.out_of_fold.y[..., 0] - data.y).abs().mean())
        true.append((mno.predict(model, test) - test.y).abs().mean())
    assert 0.85 < sum(reported) / sum(true) < 1.4


def test_adapting_keeps_the_old_runs_unless_told_or_contradicted():
    def shifted(count, seed, offset=0.0):
        alpha = tasks(count, seed) + torch.tensor([0.0, 1.0])
        return mno.Dataset(alpha=alpha, x=X[::2], y=wave(alpha, X[::2]) + offset)

    model = kernel(waves(25))
    assert kernel(shifted(20, 1), model=model) is model and len(model.runs) == 45
    assert error(model, waves(20, 2)) < 5e-3 and error(model, shifted(20, 3)) < 5e-3
    assert not mno.unsupported(model, waves(25)).any()
    with pytest.warns(FitWarning, match="gives other outputs"):
        kernel(shifted(15, 4, offset=1.0), model=model)
    assert len(model.runs) == 15
    assert len(kernel(waves(10), model=model, forget=True).runs) == 10


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_copies_of_noisy_runs_do_not_hide_the_noise(dtype):
    alpha = tasks(30)
    y = wave(alpha, X[-1:]) + 0.3 * random(1, 30, 1)

    def fitted(*others):
        both = torch.cat([alpha] * (1 + len(others))), torch.cat([y, *others])
        return kernel(mno.Dataset(alpha=both[0], x=POINT, y=both[1]))

    new = tasks(20, 2), None, POINT
    clean, twice = fitted(), fitted(y.to(dtype).double())
    assert len(twice.runs) == 30
    torch.testing.assert_close(twice(*new), clean(*new), rtol=0, atol=0.02)
    assert len(fitted(repeat := y + 0.1 * random(2, 30, 1), repeat, y).runs) == 60


@pytest.mark.parametrize("is_masked", [False, True])
def test_new_runs_on_part_of_the_domain_leave_the_rest_as_it_was(is_masked):
    model, alpha = kernel(waves(25)), tasks(8, 1)
    x, mask = (X, (X.T < 0.5).expand(8, -1)) if is_masked else (X / 2, None)
    kernel(mno.Dataset(alpha=alpha, x=x, y=wave(alpha, x), mask=mask), model=model)
    assert len(model.runs) == 33 and error(model, waves(20, 2)) < 1e-3


def test_the_spread_follows_weights_that_are_loaded():
    model, alpha = kernel(waves(8), steps=1), tasks(3, 1)
    other = copy.deepcopy(model)
    other.branches.banks[0].settings[:, -1] = 0.0
    model.spread(alpha, None)
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.spread(alpha, None), other.spread(alpha, None))
