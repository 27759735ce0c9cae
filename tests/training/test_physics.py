import pytest
import torch

import mno_ext as mno
from mno_ext.training import Physics
from run_cases import TINY, decay, decay_physics, error


def test_labels_and_a_residual_combine_each_on_its_own_points():
    few, test = decay(10, 2, points=2, high=1.3), decay(seed=1)  # only x = 0 and 1, and small alpha
    alone = mno.fit(mno.Dataset(**few), steps=150, **TINY)
    model = mno.fit(mno.Dataset(**few), steps=150, physics=decay_physics(), **TINY)
    assert error(model, test) < min(0.015, error(alone, test) / 4)
    assert model.scaling.alpha.high > 1.9


def test_the_units_of_a_residual_do_not_matter_but_its_weight_does():
    given, data = decay_physics(), mno.Dataset(**decay())

    def theta(factors=(1, 1), weight=1.0):
        def residual(*batch):
            return [factor * r for factor, r in zip(factors, given.residual(*batch), strict=True)]

        return mno.fit(data, steps=4, physics=[Physics(residual, given.data, weight)], **TINY).theta

    assert torch.equal(theta(), theta(factors=(2.0**60, 2.0**-40)))
    assert not torch.allclose(theta(), theta(weight=100))


def test_a_residual_sees_physical_units_on_points_of_each_sample():
    arrays, calls = decay(), []
    x = 5 + torch.rand(30, 4, 50, 1, dtype=torch.float64)

    def residual(model, alpha, u, x):
        if isinstance(model, mno.SeparableMNO):  # not the search for a missing condition
            calls.append((alpha, u, x))
        return model.derivative(alpha, u, x, order=2)

    physics = Physics(residual, mno.Dataset(alpha=100 + arrays["alpha"], u=arrays["u"], x=x))
    mno.fit(mno.Dataset(**arrays), steps=1, physics=physics, **TINY)
    assert calls
    for alpha, u, points in calls:
        assert alpha.shape == u.shape == (32, 1) and points.shape == (32, 16, 1)
        assert alpha.min() > 100 and torch.isin(points, x).all()


@pytest.mark.parametrize(
    ("residual", "columns", "message"),
    [
        (lambda model, *batch: model(*batch).detach(), 1, "not detached"),
        (lambda model, *batch: model(*batch) * torch.nan, 1, "not finite"),
        (lambda model, *batch: model(*batch), 2, "x with 2 column"),
    ],
)
def test_bad_residuals(residual, columns, message):
    physics = Physics(residual, mno.Dataset(**decay() | {"x": torch.rand(5, columns), "y": None}))
    with pytest.raises(ValueError, match=message):
        mno.fit(mno.Dataset(**decay()), steps=1, physics=physics, **TINY)


def test_default_features_do_not_damage_a_second_order_residual():
    torch.manual_seed(0)
    x, k = torch.linspace(0, 1, 64)[:, None], torch.pi * torch.arange(1, 4)
    u, new = torch.randn(300, 3), torch.randn(100, 3)
    solutions = (torch.sin(k * x) / k**2).T

    def poisson(model, alpha, u, x):
        inside = model.derivative(alpha, u, x, (2,)) + u @ torch.sin(k * x).T
        return inside, model(alpha, u, torch.tensor([[0.0], [1.0]]))

    ten = mno.Dataset(u=u[:10], x=x, y=u[:10] @ solutions)
    physics = mno.Physics(poisson, mno.Dataset(u=u, x=x))
    model = mno.fit(ten, steps=300, seed=1, physics=physics, progress=False)
    assert model.fourier_features == 8
    assert mno.evaluate(model, mno.Dataset(u=new, x=x, y=new @ solutions)).errors.mean() < 0.01
