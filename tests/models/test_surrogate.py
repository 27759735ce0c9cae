"""The general routes equal the fused ones, and classes of users are saved or refused."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import mno_ext as mno
from mno_ext.models import Affine, Surrogate
from mno_ext.models.response import Response, frozen
from mno_ext.schema import Quantity, Schema
from own_models import Blend, Modulated
from surrogate_cases import NAMES, build, waves


class Plain(mno.SeparableMNO):
    """Defining `compute` puts it on the general routes."""

    def compute(self, alpha, u, x):
        return super().compute(alpha, u, x)


def general_and_fused(route, **options):
    fused = build(**options).double()
    if route == "physical":
        return mno.Mean([fused, fused]), fused
    general = Plain(**fused.config).double()
    general.scaling = copy.deepcopy(fused.scaling)
    general.load_state_dict(fused.state_dict())
    assert type(general).forward is Surrogate.forward
    return general, fused


def arguments(x=()):
    torch.manual_seed(1)
    return (
        torch.randn(2, 1, 3).double(),
        torch.randn(2, 3, 5).double(),
        torch.rand(*x, 7, 2).double(),
    )


both_routes = pytest.mark.parametrize("route", ["standardized", "physical"])
OPTIONS = [{}, {"scaled": False, "clip": 0.5}, {"channels": 2, "clip": 2.0, "knee": [0.1, 0]}]


@both_routes
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("points", [(), (2, 1), (2, 3)])
def test_outputs_losses_and_derivatives(route, options, points):
    general, fused = general_and_fused(route, **options)
    alpha, u, x = arguments(points)
    mask = (torch.rand(2, 3, 7) < 0.7) & (torch.arange(7) > 0)
    padded = x.masked_fill((torch.arange(7) == 0)[:, None], math.nan)
    target = torch.randn_like(fused(alpha, u, x))
    target[:, :, 0] = math.nan

    def results(model):
        found = [model(alpha, u, x), model(alpha, u, x, standardized=True)]
        for standardized in (False, True):
            found.append(model(alpha, u, padded, mask=mask, standardized=standardized))
            found.append(model(alpha, u, padded, target, mask, standardized=standardized))
        found += [model.derivative(alpha, u, padded, o, mask) for o in ((1, 0), (1, 1), (0, 3))]
        total = sum(each.square().sum() for each in found)
        return found, torch.autograd.grad(total, list(model.parameters()))

    torch.testing.assert_close(results(general), results(fused))


@both_routes
@pytest.mark.parametrize("per_sample", [False, True])
def test_the_response(route, per_sample, monkeypatch):
    monkeypatch.setattr("mno_ext.models.surrogate.RESPONSE_POINTS", 50)
    models = general_and_fused(route, channels=2, clip=2.0)
    alpha, u, x = torch.randn(5, 3).double(), *arguments((2, 3) if per_sample else ())[1:]
    given = u[0], x[0] if per_sample else x, torch.ones(3, 7, dtype=torch.bool)
    torch.testing.assert_close(*(Response(frozen(model), *given)(alpha) for model in models))


def test_a_wrapper_finds_slopes_on_a_large_offset():
    model, (_, u, x) = build(), arguments()
    model.scaling.alpha = Affine(1e10, 1, 1e10 - 2, 1e10 + 2)
    given, steps = (u[0], x, torch.ones(3, 7, dtype=torch.bool)), torch.eye(3).double()
    found, expected = (
        Response(frozen(each), *given).linearized(steps / 3, steps)[1]
        for each in (mno.Mean([model]), model)
    )
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_dtypes_and_bad_calls():
    model, (alpha, u, x) = Modulated(3, 5, 2), arguments()
    assert model(alpha, u, x).dtype == torch.float64
    for each in (model, mno.Mean([model])):
        assert each(alpha.float(), u.float(), x.float()).dtype == torch.float32
        assert each(alpha[:0], u[:0], x).shape == (0, 3, 7)
    with pytest.raises(ValueError, match="same number of axes"):
        model(alpha[:, 0], u, x)
    model.last = nn.Linear(24, 2)
    with pytest.raises(
        ValueError, match=r"Modulated.compute must return .*\(6, 7, 1\).*\(6, 7, 2\)"
    ):
        model(alpha, u, x)
    with pytest.raises(ValueError, match="gives alpha 1 columns, but the model has 3"):
        model.schema = Schema(alpha=["k"])


def test_only_a_kink_in_x_forbids_second_derivatives():
    model = Modulated(3, 5, 2)
    model.encoder[1] = nn.ReLU()
    assert model.derivative(*arguments(), (1, 1)).any()
    with pytest.raises(ValueError, match="piecewise linear"):
        mno.Mean([build(activation="relu")]).derivative(*arguments(), (1, 1))


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(model, **own):
        mno.save(model, tmp_path / "model.safetensors", overwrite=True)
        loaded = mno.load(tmp_path / "model.safetensors", **own)
        assert type(loaded) is type(model)
        assert torch.equal(loaded(*arguments()), model(*arguments()))
        return loaded

    return through_a_file


class Empty(mno.SeparableMNO):
    pass


class Squashed(mno.SeparableMNO):
    def __init__(self, *args, limit=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.limit = limit

    def compute(self, alpha, u, x):
        return self.limit * super().compute(alpha, u, x).tanh()


class Positional(mno.MIONet):
    def __init__(self, *args):
        super().__init__(*args)


class Starred(mno.Wrapper):
    def __init__(self, *members):
        super().__init__(members)

    def compute(self, alpha, u, x):
        return self.members[0](alpha, u, x) - self.members[1](alpha, u, x)


def test_subclasses_are_saved(reloaded):
    model = Empty(3, 5, 2, (2, 3, 4), 8, periodic={1: 2.0}, fourier_features=1)
    assert type(model).forward is mno.SeparableMNO.forward
    reloaded(model.pruned(0.5).double())
    assert reloaded(Squashed(3, 5, 2, width=4, limit=0.3)).limit == 0.3
    reloaded(Positional(3, 5, 2, 4, 8))
    reloaded(Starred(build(), build("mno")))
    reloaded(Empty(3, 5, 2, (2, 3, 4), 8, u_branch=nn.Linear(5, 3)), u_branch=nn.Linear(5, 3))


def test_members_are_saved_whole_at_any_depth(reloaded):
    members = [build(name) for name in NAMES] + [
        build(u_branch=nn.Linear(5, 4)),
        Modulated(3, 5, 2),
    ]
    members[0].points = torch.rand(4, 2).double()
    model = Blend([mno.Mean(members, clip=4.0), members[0]])
    with pytest.raises(ValueError, match=r"members\.0\.members\.5\.u_branch"):
        reloaded(model)
    loaded = reloaded(model, **{"members.0.members.5.u_branch": nn.Linear(5, 4)})
    assert loaded.members[1] is loaded.members[0].members[0] and loaded.members[0].clip == 4
    assert torch.equal(loaded.members[1].points, members[0].points)


class Rich(Surrogate):
    def __init__(self, sizes, powers, basis, mix, squash):
        super().__init__(*sizes)
        self.sizes, self.powers, self.mix, self.squash = sizes, powers, mix, squash
        self.register_buffer("basis", basis)
        self.register_buffer("ramp", torch.linspace(1, 2, 3), persistent=False)
        self.inner = mno.SeparableMNO(*sizes, (2, 3, 4), 8)
        self.one, self.tied = nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.one.weight

    def compute(self, alpha, u, x):
        alpha = self.tied(self.one(alpha @ self.basis)) * self.ramp ** self.powers[1]
        return self.squash(self.inner(alpha, u, x)) * float(self.mix.sum())


def test_arguments_of_every_kind_come_back(reloaded):
    model = Rich((3, 5, 2), {1: 2}, torch.randn(3, 3), np.arange(3), torch.sin).double()
    model.inner, model.clip = model.inner.pruned(0.5), 50.0
    state = torch.get_rng_state()
    with torch.random.fork_rng():
        loaded = reloaded(model, squash=torch.sin)
    assert loaded.sizes == (3, 5, 2) and loaded.clip == 50 and isinstance(loaded.mix, np.ndarray)
    assert loaded.tied.weight is loaded.one.weight and loaded.ramp.dtype == torch.float64
    assert torch.equal(state, torch.get_rng_state())


def test_what_the_file_would_lose_is_refused(tmp_path, monkeypatch):
    class Forgetful(Modulated):
        @property
        def config(self):
            return {name: value for name, value in super().config.items() if name != "gain"}

    class Random(Modulated):
        def __init__(self):
            super().__init__(3, 5, 2, gain=torch.rand(24))

    class Careless(Modulated):
        def __init__(self, size):
            super().__init__(3, 2, 1, width=size)

    path = tmp_path / "model.safetensors"
    for model in (Forgetful(3, 5, 2, gain=1.01), Random(), mno.Mean([Random(), build()])):
        with pytest.raises(ValueError, match=r"cannot save this .*gives other outputs"):
            mno.save(model, path)
    for model in (Careless(4), mno.Mean([Careless(4)])):
        with pytest.raises(ValueError, match=r"set self\.size = size in __init__"):
            mno.fit(waves(10, 0), model, steps=1, callback=lambda *_: pytest.fail("it trained"))
    assert not path.exists()
    mno.save(Modulated(3, 5, 2), path)
    monkeypatch.setattr(Modulated, "compute", lambda self, alpha, u, x: alpha[:, :1] * x[..., 0])
    with pytest.raises(ValueError, match="Its code must be the same"):
        mno.load(path)


def test_a_class_is_found_by_a_unique_name_only(tmp_path, monkeypatch):
    classes, path = mno.models.surrogate.CLASSES, tmp_path / "model.safetensors"

    def define(module):
        kind = type("Mean", (Modulated,), {"__module__": module})
        monkeypatch.setitem(classes, (module, "Mean"), classes.pop((module, "Mean")))
        return kind

    mno.save(define("first")(3, 5, 2), path)
    del classes["first", "Mean"]
    with pytest.raises(ValueError, match="needs the class Mean of the module first"):
        mno.load(path)
    second = define("second")
    assert type(mno.load(path)) is second
    define("third")
    with pytest.raises(ValueError, match="second and third each have one"):
        mno.load(path)
    define("first")


def named(alpha=("k [W]", "c", "r"), sensors=(0, 1, 2, 3, 4)):
    model = build()
    u = Quantity("load", "N", sensors={"s": sensors})
    model.schema = Schema(alpha=alpha, u=[u], x=["t", "s"], y=["T [K]"], reading={"y": ["T"]})
    return model


def test_a_wrapper_takes_its_members_schema_and_refuses_others(reloaded):
    mean = mno.Mean([build(scaled=False), named(), named()])
    assert reloaded(mean).schema.to_dict() == named().schema.to_dict()
    for other, message in (
        (named(("c", "k [W]", "r")), r"column 0 of alpha is k \[W\] in one, and c in the other"),
        (named(("k [kW]", "c", "r")), r"k \[kW\]"),
        (named(sensors=(0, 1, 2, 3, 5)), "load at different sensors"),
        (build(), r"alpha\[0\]"),
        (build(channels=2), "same channels"),
    ):
        with pytest.raises(ValueError, match=message):
            mno.Mean([named(), other])
    with pytest.raises(TypeError, match="one or more models"):
        mno.Mean([])


def test_a_wrapper_trusts_only_the_range_and_the_periods_of_all_members():
    first, second = build(periodic={0: 1.0, 1: 2.0}), build(periodic={1: 2.0})
    second.scaling.alpha = Affine(0, 1, [-3, 0, 1], 1.5)
    mean = mno.Mean([first, second])
    assert mean.scaling.alpha.table[2:].tolist() == [[-2, 0, 1], [1.5] * 3]
    assert mean.periodic == {1: 2.0} and first.scaling.alpha.low.tolist() == [-2] * 3
