"""What `fit(time=...)` finds in the data, and what it refuses."""

import copy
import signal

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis.report.comparison import compare
from mno_ext.models.rollout import Dense
from mno_ext.training import FitWarning, fit_with_history
from mno_ext.training.checkpoint import Interrupted
from mno_ext.training.history import Record
from mno_ext.training.rollout.course import unrolled
from rollout_cases import changed, drifting, error, fit, forced

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def test_outputs_that_are_not_the_whole_state_get_a_history():
    model = fit(forced(200, 2, channels=1), steps=200)
    assert model.history > 1 and error(model, forced(20, 12, seed=1, channels=1)) < 0.06


def test_few_long_records_validate_on_their_ends():
    data = forced(2, 60, start=False)
    model, history = fit_with_history(data, time="t", steps=60, coverage=0.9, progress=False)
    assert "last 15% of each of the 2 records" in history.split.description
    assert history.settings["horizon"][9] < 0.02 and model.bands.count == 2
    comparison = compare(model, data, history.split)
    assert comparison.model_wins and comparison.model.horizon[0]["until"] > 51


def test_the_ends_of_few_records_are_not_trained_on():
    data = forced(1, 30, start=False)
    y = data.y.clone()
    y[:, -40:] *= 2
    models = [fit(each, steps=1, history=1) for each in (data, changed(data, y=y))]
    assert all(map(torch.equal, *(each.step.state_dict().values() for each in models)))


def test_a_fine_record_is_stepped_through_in_strides():
    model = fit(forced(30, dt=0.01), history=1)
    assert model.timing.interval > 0.035 and error(model, forced(5, 8, seed=1, dt=0.01)) < 0.04


@pytest.mark.parametrize("first", [0, 1])
def test_a_rough_field_gets_a_spectral_step(first):
    model = fit(drifting(100, first=first), steps=120, width=8, depth=3, history=1)
    assert isinstance(model.step, mno.SpectralMNO) and model.timing.lead == first
    assert error(model, drifting(10, 12, seed=1, first=first)) < 0.12
    between = drifting(2, seed=1, first=first, places=np.linspace(0.01, 1.3, 7))
    own = drifting(2, seed=1)
    assert (model(own.alpha, own.u, between.x) - between.y).abs().mean() < 0.25 * between.y.std()


def test_a_wave_on_a_grid_gets_a_history():
    assert (
        fit(
            drifting(100, 9, is_wave=True), steps=1200, width=8, depth=2, callback=lambda *_: True
        ).history
        > 1
    )


def test_a_smooth_field_on_a_mesh_is_stepped_in_its_patterns():
    data = drifting(60, 12, modes=2, places=np.random.default_rng(0).random(60))
    points = torch.cat(
        [data.x[:, :1].mul(6.283).cos(), data.x[:, :1].mul(6.283).sin(), data.x[:, 1:]], 1
    )
    data = changed(
        data,
        x=points,
        schema=mno.Schema(alpha="c", u=mno.Quantity("w0", shape=60), x=["a", "b", "t"], y="w"),
    )
    model = fit(data, history=1)
    assert isinstance(model.step, Dense) and model.state.size == 4 and error(model, data) < 0.01
    rough = changed(data, u=data.u + 0.2 * torch.randn(data.u.shape))
    assert mno.unsupported(model, rough).all() and not mno.unsupported(model, data).any()


class Linear(mno.Surrogate):
    def __init__(self, alpha_dim, u_dim, x_dim, channels=None):
        super().__init__(alpha_dim, u_dim, x_dim, channels)
        self.layer = torch.nn.Linear(alpha_dim + u_dim, channels)

    def compute(self, alpha, u, x):
        return self.layer(torch.cat([alpha, u], 1))[:, None].expand(-1, x.shape[1], -1)


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("separable", {"width": 16, "ranks": (4, 8, 8)}, 0.25),
        ("auto", {"step": Linear}, 0.9),
    ],
)
def test_any_architecture_can_be_the_step(name, options, limit, tmp_path):
    mno.save(fit(forced(40, 2), name, history=1, **options), tmp_path / "model")
    assert error(mno.load(tmp_path / "model"), forced(5, seed=1)) < limit


def test_plain_arrays_uneven_times_and_gaps():
    data = forced(60, dt=0.02, start=False)
    kept = np.cumsum(np.r_[0, np.random.default_rng(0).integers(4, 7, 33)])
    mask = torch.ones(60, len(kept), dtype=torch.bool)
    mask[::2, 10] = False
    y = data.y[:, kept].masked_fill(~mask[..., None], 1e6)
    plain = mno.Dataset(alpha=data.alpha, u=data.u[:, kept], x=data.x[kept], y=y, mask=mask)
    assert (
        error(
            fit(plain, time=0, history=1), changed(forced(5, 8, seed=1, start=False), schema=None)
        )
        < 0.03
    )


def test_a_start_that_is_not_in_u_is_reported():
    data = forced(60)
    with pytest.warns(FitWarning, match="a start that varies must be a part of u"):
        fit(changed(data, u=data.u[:, 2:], schema=None), steps=30, history=1)


def test_windows_grow_with_noise_or_instability_only():
    def after(*losses):
        return unrolled([Record(0, 0, *each) for each in losses], 1.0, 16)

    assert after((0.1, 0.5), (1e-2, 1e-2), (1e-4, 1e-4), (1e-4, 1e-4)) == 1
    assert after((0.1, 1e-2), (0.1, 1e-2)) == after((1e-4, 1.0), (1e-5, 1.0)) == 4
    assert after(*[(0.1, 1.0)] * 5) == 16


def test_adapting_keeps_the_old_tasks():
    def part(data, chosen):
        return changed(data, **{k: v[chosen] for k, v in data.arrays().items() if k != "x"})

    data, test = forced(200, 2), forced(60, 6, seed=1)
    old = fit(part(data, data.alpha[:, 0] < 1.5), history=1)
    new = mno.fit(part(data, data.alpha[:, 0] > 2.5), copy.deepcopy(old), steps=200, progress=False)
    soft, stiff = part(test, test.alpha[:, 0] < 1.5), part(test, test.alpha[:, 0] > 2.5)
    assert error(new, stiff) < error(old, stiff) / 5 and error(new, soft) < 0.02
    assert mno.unsupported(old, stiff).all() and mno.unsupported(new, stiff).sum() <= 1


def test_few_records_get_a_kernel_that_can_be_adapted(monkeypatch):
    monkeypatch.setattr("mno_ext.training.rollout.kernel.LEAST_WORTH", 0)
    monkeypatch.setattr("mno_ext.training.rollout.kernel.NOISY", 1)
    monkeypatch.setattr("mno_ext.training.rollout.kernel.PAIRS", 200)
    model, test = fit(forced(12, 2), steps=25, history=1), forced(10, seed=1)
    assert isinstance(model.step, mno.KernelMNO) and error(model, test) < 0.05
    assert error(mno.fit(forced(9, 2, seed=2), model, steps=25, progress=False), test) < 0.05


def test_a_resumed_run_gives_the_same_bits(tmp_path):
    def interrupt(_, record):
        if record.step < 25:
            signal.raise_signal(signal.SIGINT)

    data, path = forced(20, 2, noise=0.05), tmp_path / "checkpoint"
    with pytest.raises(Interrupted):
        fit(data, steps=50, checkpoint=path, callback=interrupt)
    resumed, whole = fit(data, steps=50, checkpoint=path, resume=True), fit(data, steps=50)
    assert mno.predict(resumed, data).equal(mno.predict(whole, data))


def test_the_report_advises_time_where_it_would_help():
    data = forced(30, 2)
    model, history = fit_with_history(data, "separable", steps=5, width=8, progress=False)
    assert "--time t will probably" in compare(model, data, history.split).advice


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"time": "s"}, "there is t"),
        ({}, {"density": 0.5}, "density cannot go with time"),
        ({}, {"history": 30}, "history must be at most 7"),
        ({"schema": None}, {}, "not clear which of them change in time"),
        ({"schema": None, "alpha": torch.rand(9, 21), "u": torch.rand(9, 2)}, {}, "give it in u"),
        (
            {
                "schema": None,
                "u": None,
                "x": torch.rand(9, 21, 1) + 9 * torch.arange(9.0)[:, None, None],
            },
            {},
            "do not form whole frames",
        ),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(ValueError, match=message):
        fit(changed(forced(9, 2), **change), steps=1, **options)


def test_ctrl_c_between_the_choice_of_history_and_a_validation_stays_an_interrupt(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mno_ext.training.loop.Trainer._validate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(forced(12, 1.5), steps=100)
