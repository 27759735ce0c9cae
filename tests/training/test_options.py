"""A user's loss and callback, and what a run gives a model of any kind."""

import copy
import inspect

import pytest
import torch
from torch.nn.functional import l1_loss, mse_loss

import mno_ext as mno
from mno_ext.models import Affine
from mno_ext.training import checkpoint, fit_with_history, scaling
from own_models import Modulated
from surrogate_cases import trained, waves

SMALL = {"ranks": (4, 4, 8), "width": 16, "depth": 1, "progress": False}


def changed(data, **arrays):
    return mno.Dataset(**data.arrays() | arrays)


def losses(history):
    return [[record.train_loss, record.validation_loss] for record in history.records]


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_both_forms_take_the_same_arguments():
    assert inspect.signature(mno.fit).parameters == inspect.signature(fit_with_history).parameters


def test_an_absolute_loss_ignores_outliers_and_chooses_the_weights():
    clean, generator = waves(60, 0), torch.Generator().manual_seed(0)
    data = changed(clean, y=clean.y + 5 * (torch.rand(clean.y.shape, generator=generator) < 0.1))
    robust, history = fit_with_history(data, steps=150, loss=l1_loss, **SMALL)
    plain = mno.fit(data, steps=150, **SMALL)
    assert mno.evaluate(robust, clean).rmse < 0.2 * mno.evaluate(plain, clean).rmse
    y, predicted = (
        t.flatten(0, 1)[history.split.validation] for t in (data.y, mno.predict(robust, data))
    )
    expected = (predicted - y).abs().mean() / (robust.scaling.y.shift - y).abs().mean()
    assert history.best.validation_loss == pytest.approx(float(expected), rel=1e-4)
    assert history.settings["loss"] == "l1_loss"


def test_the_units_of_y_and_of_the_loss_do_not_matter():
    data = waves(30, 0)
    expected = losses(fit_with_history(data, steps=10, loss=mse_loss, **SMALL)[1])
    for y, loss in (
        (data.y * 1e-25, mse_loss),
        (data.y + 1e9, torch.nn.MSELoss()),
        (data.y, lambda a, b: 1e6 * mse_loss(a, b, reduction="sum")),
    ):
        found = losses(fit_with_history(changed(data, y=y), steps=10, loss=loss, **SMALL)[1])
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("channels", [(), (2,)])
def test_a_loss_sees_physical_values_with_exact_zeros(channels):
    data, seen = waves(20, 0), []
    levels = torch.tensor([0.0, 1e-12, 300.0])
    y = levels[torch.randint(3, (*data.y.shape, *channels), generator=torch.manual_seed(0))]
    mask = (torch.arange(32) < 30).expand(20, 6, -1).clone()
    y[~mask] = torch.nan

    def loss(predicted, target):
        seen.append((predicted.detach(), target))
        return l1_loss(predicted, target)

    model = mno.fit(changed(data, y=y, mask=mask), steps=2, loss=loss, **SMALL)
    for predicted, target in seen:
        assert predicted.shape == target.shape and target.shape[1:] == (32, *channels)
        assert torch.equal(target.unique(), levels) and predicted.dtype == torch.float32
        assert (predicted == 0).sum() == predicted.numel() // 16
    assert torch.equal(model.points, data.x[:30])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda a, b: (a - b).abs(), "one number, got shape"),
        (lambda a, b: l1_loss(a, b).item(), "one number, got float"),
        (lambda a, b: l1_loss(a.detach(), b), "not detached"),
        (lambda a, b: l1_loss(a, b) / 0, "inf for predicting the mean"),
        ("l1", "must be a function"),
    ],
)
def test_a_bad_loss_is_named(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mno.fit(waves(10, 0), steps=1, loss=loss, **SMALL)


def test_a_callback_watches_and_stops_a_run_that_then_resumes(tmp_path):
    data, records, errors = waves(30, 0), [], []
    options = SMALL | {"steps": 100, "loss": l1_loss}

    def watch(model, record):
        records.append(record)
        errors.append(float(model(data.alpha[:, None], data.u, data.x, data.y)))

    whole, history = fit_with_history(data, callback=watch, **options)
    assert records == history.records and len(records) == 5
    options["checkpoint"] = tmp_path / "checkpoint.safetensors"
    stopped, history = fit_with_history(data, callback=lambda _, r: r.step >= 40, **options)
    assert [record.step for record in history.records] == [20, 40] and stopped.statistics
    assert float(stopped(data.alpha[:, None], data.u, data.x, data.y).detach()) == errors[1]
    with pytest.raises(ValueError, match="loss is l1_loss there, but mse_loss here"):
        mno.fit(data, resume=True, **options | {"loss": mse_loss})
    assert_same(mno.fit(data, resume=True, **options), whole)


def test_a_callback_cannot_stop_pruning_but_can_stop_at_an_adapted_start():
    model, history = fit_with_history(
        waves(30, 0), steps=100, density=0.25, callback=lambda *_: True, **SMALL
    )
    assert history.records[-1].step == 60 and model.theta.count_nonzero() == 32
    model = copy.deepcopy(trained())
    _, history = fit_with_history(waves(9, 1), model, steps=50, callback=lambda *_: True)
    assert [record.step for record in history.records] == [0]


@pytest.mark.parametrize("warped_first", [False, True])
def test_a_resumed_run_keeps_its_whole_scaling(warped_first, tmp_path, monkeypatch):
    data, usual = waves(30, 0), scaling.fit_scaling

    def warped(*arguments, **options):
        found = usual(*arguments, **options)
        found.alpha = Affine(1.2, 0.2, 1, 2, knee=1.0)
        return found

    def fit(route, **options):
        monkeypatch.setattr(scaling, "fit_scaling", route)
        torch.manual_seed(0)
        model = mno.Mean([Modulated(3, 2, 1), mno.SeparableMNO(3, 2, 1, (2, 2, 2), 8, 1)])
        return mno.fit(data, model, steps=30, progress=False, **options)

    before, after = (warped, usual) if warped_first else (usual, warped)
    path = tmp_path / "checkpoint.safetensors"
    fit(before, checkpoint=path, callback=lambda *_: True)
    assert checkpoint.read_state(path)["format_version"] == 4
    assert_same(fit(after, checkpoint=path, resume=True), fit(before))


def test_what_a_model_cannot_do_is_refused():
    data, model = waves(10, 0), Modulated(3, 2, 1)
    for name, value in (("density", 0.5), ("bounds", mno.theory.Bounds(theta=1.0))):
        with pytest.raises(ValueError, match=f"{name} is for the models made of theta.*Modulated"):
            mno.fit(data, model, steps=1, **{name: value})
    with pytest.raises(ValueError, match="one dtype"):
        mno.fit(data, mno.Mean([model, copy.deepcopy(model).double()]), steps=1)
    with pytest.raises(ValueError, match="no parameters to train"):
        mno.fit(data, model.requires_grad_(False), steps=1)


def test_a_frozen_member_is_left_alone_and_own_points_keep_the_shared_ones():
    frozen, data = copy.deepcopy(trained()).requires_grad_(False), waves(10, 1)
    data = changed(data, alpha=data.alpha + 1, x=data.x.expand(10, 6, -1, -1))
    physics = mno.Physics(lambda model, *inputs: model.derivative(*inputs, 2), data)
    mean = mno.fit(data, mno.Mean([frozen, Modulated(3, 2, 1)]), steps=3, physics=physics)
    assert_same(frozen, trained())
    assert mean.members[1].scaling.alpha.low.min() > 2 and mean.scaling.alpha.high.min() > 2
    assert torch.equal(mean.points, trained().points) and mean.members[1].points is None
