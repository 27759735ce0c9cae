import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import mno_ext as mno
from mno_ext.analysis.inversion.posterior import InversionWarning, invert, invert_tasks
from mno_ext.data import split_data
from mno_ext.models import Affine, Scaling, measure_tasks
from mno_ext.models.response import Response, frozen
from surrogate_cases import NAMES, build, run, trained, waves


def unmeasured(*arguments, **options):
    with pytest.warns(InversionWarning, match="own error was never measured"):
        return invert(*arguments, **options)


def experiment(seed=1):
    data = waves(1, seed)
    return data.alpha[0], (data.u[0], data.x, data.y[0])


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_the_contracted_response_is_the_model(name, per_sample):
    model = frozen(build(name, channels=2, clip=1.0, periodic={0: 0.9}))
    alpha, u = torch.randn(4, 3).double(), torch.randn(3, 5).double()
    x = torch.rand(*[3] * per_sample, 7, 2).double()
    response = Response(model, u, x, torch.ones(3, 7, dtype=torch.bool))
    expected = model(alpha[:, None], u[None], x[None] if per_sample else x)
    torch.testing.assert_close(response(model.scaling.alpha.standardize(alpha)), expected)


@pytest.mark.parametrize("noise", [0.02, 0.0])
def test_intervals_cover_new_tasks_even_when_model_error_is_all(noise):
    data, covered, errors = waves(40, seed=1, inputs=3), [], []
    torch.manual_seed(0)
    for alpha, u, y in zip(data.alpha, data.u, data.y, strict=True):
        found = invert(trained(), u, data.x, y + noise * torch.randn_like(y), noise=noise)
        covered.append((found.low <= alpha) & (alpha <= found.high))
        errors.append((found.alpha - alpha).abs())
    assert torch.stack(covered).double().mean(0).min() >= 0.75
    assert torch.stack(errors)[:, 0].mean() < 0.03


@pytest.mark.filterwarnings("error")
def test_the_direction_that_no_reading_sees_is_reported_and_can_be_fixed():
    alpha, readings = experiment()
    found = invert(trained(), *readings, noise=0.01)
    (direction,) = found.unidentified
    assert abs(torch.cosine_similarity(direction, torch.tensor([0.0, 1, -1]), dim=0)) > 0.99
    assert found.std[0] < 0.03 < 0.1 < found.std[1]
    torch.testing.assert_close(found.fitted, readings[2], atol=0.03, rtol=0)

    known = float(alpha[2])
    found = invert(trained(), *readings, noise=0.01, bounds=([1, 1, known], [2, 2, known]))
    assert not len(found.unidentified) and found.low[2] == found.high[2] == known
    assert abs(found.alpha[1] - alpha[1]) < 0.03


def test_a_user_prior_settles_what_the_readings_leave_open():
    alpha, readings = experiment()
    spread = torch.tensor([0.3, 0.01, 0.3]).double()
    examples = alpha + spread * torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    for prior in ((alpha, spread), (alpha.numpy(), spread.square().diag()), examples):
        found = invert(trained(), *readings, noise=0.01, prior=prior)
        assert (found.alpha - alpha).abs().max() < 0.04 and 0.008 < found.std[1] < 0.015


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
def test_wrong_noise_and_tasks_beyond_the_bounds_are_reported():
    alpha, (u, x, y) = experiment()
    with pytest.warns(InversionWarning, match="misses the readings"):
        invert(trained(), u, x, y + 0.2 * torch.randn_like(y), noise=0.01)
    high = float(alpha[0]) - 0.2
    with pytest.warns(InversionWarning) as caught:
        found = invert(trained(), u, x, y, noise=0.01, bounds=(0.5, [high, 2, 2]))
    assert "pull alpha[0]" in str(caught[0].message)
    assert found.alpha[0] == pytest.approx(high) and found.high[0] <= high


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.inversion.posterior.InversionWarning")
def test_the_interval_reaches_a_task_just_beyond_the_training_range():
    model, x, plain = exact(1, torch.clone, 1), torch.rand(25, 1), Affine(0, 1, 0, 1)
    model.scaling = Scaling(alpha=plain, u=None, x=plain, y=plain)
    found = invert(model, None, x, torch.full((25,), 1.006), noise=0.01)
    assert found.alpha == 1 and found.low < 1 and 1.006 < found.high < 1.01


def test_an_error_measured_on_few_tasks_gives_wider_intervals():
    model, readings, widths = copy.deepcopy(trained()), experiment()[1], []
    for tasks in (2, 100):
        offsets = torch.tensor([[0.5, 0, 0]]).double().expand(tasks, -1)
        model.statistics = replace(model.statistics, offsets=offsets)
        found = invert(model, *readings, noise=0.01, bounds=(-5, 5))
        widths.append(float((found.high - found.alpha)[0] / found.std[0]))
    assert widths == pytest.approx([2.92, 1.66], rel=0.02)  # Student's quantiles


def test_a_task_without_readings_is_refused_rather_than_skipped():
    data, mask = waves(3, seed=2), torch.ones(3, 6, 32, dtype=torch.bool)
    mask[1] = False
    with pytest.raises(ValueError, match="no reading of task 1"):
        next(invert_tasks(trained(), mno.Dataset(u=data.u, x=data.x, y=data.y, mask=mask), 0.01))


def test_masked_readings_play_no_part():
    _, (u, x, y) = experiment()
    mask = (torch.arange(32) < 20).expand(6, -1)
    padded_x = x.expand(6, -1, -1).masked_fill(~mask[..., None], math.nan)
    found = invert(trained(), u, padded_x, y.masked_fill(~mask, math.nan), 0.01, mask=mask)
    expected = invert(trained(), u.numpy(), x[:20].numpy(), y[:, :20].numpy(), 0.01)
    torch.testing.assert_close(
        (found.alpha, found.std), (expected.alpha, expected.std), rtol=1e-5, atol=0
    )


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def exact(alpha_dim, branch, rank):
    """y = sum_k branch_k(alpha) cos(k x), with no u."""
    trunk = Through(lambda x: torch.cos(x * torch.arange(rank)))
    theta = torch.eye(rank)[:, None]
    own = {"alpha_branch": Through(branch), "trunk": trunk, "theta": theta}
    return mno.SeparableMNO(alpha_dim, None, 1, (rank, 1, rank), **own)


def test_several_starts_find_both_roots():
    model, x = exact(1, torch.square, 1), torch.rand(5, 1)
    found = unmeasured(model, None, x, torch.full((5,), 0.49), noise=0.01, bounds=(-1, 1))
    roots = torch.cat([found.alpha, found.alternatives[:, 0]]).sort().values
    assert roots.tolist() == pytest.approx([-0.7, 0.7], abs=1e-3)
    assert found.low < -0.7 and found.high > 0.7


def test_a_function_gets_the_exact_gaussian_posterior():
    torch.manual_seed(0)
    sensors, x = torch.linspace(0, 1, 40).double(), torch.linspace(0, 3, 30).double()[:, None]
    mix = torch.cos(math.pi * sensors[:, None] * torch.arange(5)) / 40
    model = exact(40, lambda alpha: alpha @ mix.to(alpha), 5)
    covariance = torch.exp(-((sensors[:, None] - sensors) ** 2) / 0.05)
    forward = torch.cos(x * torch.arange(5)) @ mix.T
    y = forward @ torch.sin(4 * sensors) + 0.01 * torch.randn(30)
    found = unmeasured(model, None, x, y, noise=0.01, prior=(0, covariance))
    gain = (
        covariance @ forward.T @ (forward @ covariance @ forward.T + 1e-4 * torch.eye(30)).inverse()
    )
    posterior = covariance - gain @ forward @ covariance
    torch.testing.assert_close(found.alpha, gain @ y, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.std, posterior.diag().sqrt(), atol=1e-4, rtol=0)
    assert (found.unidentified @ forward.T).norm(dim=1).max() < 0.02


def test_a_warped_parameter_is_found_across_decades():
    model, x, plain = exact(3, torch.tanh, 3), 3 * torch.rand(30, 1), Affine(0, 1, 0, 3)
    model.scaling = Scaling(alpha=Affine(12, 5, 1e-8, 1e-2, knee=1e-10), u=None, x=plain, y=plain)
    alpha = torch.tensor([[1e-7, 3e-5, 2e-3]]).double()
    found = unmeasured(model, None, x, model(alpha, None, x), noise=1e-3)
    torch.testing.assert_close(found.alpha, alpha[0], rtol=0.01, atol=0)
    assert (found.low > 0).all() and (found.std < 0.1 * alpha).all()


def test_statistics_are_saved_and_notice_new_weights(tmp_path):
    _, readings = experiment()
    mno.save(trained(), tmp_path / "model.safetensors")
    loaded = mno.load(tmp_path / "model.safetensors")
    found, expected = (invert(model, *readings, 0.01) for model in (loaded, trained()))
    numbers = [vars(each) | {"names": None} for each in (found, expected)]
    torch.testing.assert_close(*numbers, rtol=1e-5, atol=1e-5)
    with pytest.warns(InversionWarning, match="other weights"):
        invert(loaded.pruned(0.99), *readings, 0.01)
    loaded.statistics = replace(loaded.statistics, mean=torch.zeros(4).double())
    mno.save(loaded, tmp_path / "damaged.safetensors")
    with pytest.raises(ValueError, match=r"mean of TaskStatistics.*\(3,\)"):
        mno.load(tmp_path / "damaged.safetensors")


@pytest.mark.parametrize("name", ["separable", "deeponet"])
def test_statistics_of_ragged_rows_and_of_one_task(name):
    model, count = build(name, channels=2), 40
    mask = torch.arange(300) < torch.randint(1, 300, (count, 1))
    alpha = torch.randn(count // 2, 1).repeat(2, 1) * torch.tensor([1.0, 2, 0])
    u, x = torch.randn(count, 5), torch.rand(count, 300, 2).masked_fill(~mask[..., None], math.nan)
    y = model(alpha, u, x, mask=mask).detach() + torch.tensor([0.1, 1]) * torch.randn(count, 300, 2)
    data = mno.Dataset(alpha=alpha, u=u, x=x, y=y, mask=mask)
    statistics = measure_tasks(model, data, split_data(data))
    assert statistics.basis.shape == (1, 3) and statistics.length < 0.02 and model.training
    assert statistics.error.tolist() == pytest.approx([0.1, 1], rel=0.2)
    data = mno.Dataset(alpha=0 * alpha, u=u, x=x, y=y, mask=mask)
    assert measure_tasks(model, data, split_data(data)) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": -1}, "noise"),
        ({"noise": [0.1, 0.1]}, "noise"),
        ({"u": torch.ones(5, 2)}, "one row for each of the 6"),
        ({"u": torch.ones(6, 3)}, "u with 3 column"),
        ({"u": None}, "has no u"),
        ({"observed": torch.ones(6, 31)}, "observed"),
        ({"observed": torch.full((6, 32), math.nan)}, "nan"),
        ({"bounds": (2, 1)}, "low, high"),
        ({"bounds": (1.5, 1.5)}, "no freedom"),
        ({"prior": torch.ones(3)}, "prior"),
        ({"prior": (0, -torch.eye(3))}, "semi-definite"),
        ({"coverage": 90}, "coverage"),
        ({"starts": 10**6}, "limit"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("u", "x", "observed"), experiment()[1], strict=True)) | {"noise": 0.01}
    with pytest.raises(ValueError, match=f"(?i){message}"):
        invert(trained(), **arguments | change)


def test_a_model_that_knows_nothing_asks_for_bounds():
    model = copy.deepcopy(trained())
    model.statistics = model.scaling = None
    with pytest.raises(ValueError, match="give finite bounds or a prior"):
        invert(model, *experiment()[1], noise=0.01)


def test_the_command(tmp_path, capsys):
    data, out = waves(2, seed=2), tmp_path / "found.npz"
    mno.save(trained(), tmp_path / "model.safetensors")
    np.savez(tmp_path / "two.npz", u=data.u, x=data.x, y=data.y)
    np.savez(tmp_path / "one.npz", u=data.u[1], x=data.x, y=data.y[1])
    assert run("invert", tmp_path, tmp_path / "two.npz", "--noise", 0.01, "--out", out) == 0
    assert "Not identified" in capsys.readouterr().out
    saved = np.load(out)["alpha"]
    assert np.abs(saved - data.alpha.numpy())[:, 0].max() < 0.05
    assert run("invert", tmp_path, tmp_path / "one.npz", "--noise", 0.01, "--json") == 0
    assert json.loads(capsys.readouterr().out)["tasks"][0]["alpha"] == pytest.approx(saved[1], 1e-5)
    assert run("invert", tmp_path, tmp_path / "one.npz", "--noise", 0.01, "--low", 3) == 1
    assert "alpha[0] has 3.0 > 1.9" in capsys.readouterr().err
