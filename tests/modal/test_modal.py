"""The modal model: its shifts, each use of a surrogate, and its choice by `auto`."""

import copy
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext as mno
from field_cases import error, points
from mno_ext.models.modal.ring import Ring
from mno_ext.training import Interrupted, fit_with_history
from mno_ext.training.modal.layout import survey

QUICK = {"progress": False, "width": 48}
TIMES, PLACES = np.linspace(0, 1, 5), np.arange(32) / 32


def wave(samples=1200, seed=0, times=TIMES, places=PLACES, sensors=PLACES, speeds=(0.1, 0.2), k=2):
    """Two waves drift at the speed alpha, and their square grows."""
    rng = np.random.default_rng(seed)
    alpha, phases = rng.uniform(*speeds, (samples, 1)), rng.random((2, samples, 1))
    size = rng.uniform(0.2, 0.5, (samples, 1))

    def start(at):
        return np.sin(2 * np.pi * (at + phases[0])) + size * np.sin(
            2 * np.pi * (k * at + phases[1])
        )

    x = points(times, places)
    moved = start(x[:, 1] - alpha * x[:, 0])
    return mno.Dataset(alpha=alpha, u=start(sensors), x=x, y=moved + 0.3 * x[:, 0] * moved**2)


def changed(data, **arrays):
    return mno.Dataset(**data.arrays() | arrays)


@pytest.fixture(scope="module")
def model():
    return mno.fit(wave(), "modal", steps=300, coverage=0.9, **QUICK)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 999))
def test_a_shift_is_a_roll_to_the_peak_and_can_be_undone(shape, seed):
    size, generator = int(np.prod(shape)), torch.Generator().manual_seed(seed)
    ring = Ring(2 * size, shape, 1, 1, 0, 2 * size)
    ring.columns[0], ring.slots = torch.arange(size), torch.randperm(2 * size, generator=generator)
    ring.table[0], ring.table[1] = 1, 0
    u = torch.randperm(size, generator=generator).double()[None]
    rows, shifts = ring(u)
    by = [-int(each) for each in np.unravel_index(int(u.argmax()), shape)]
    assert rows[0, :size].equal(u.view(shape).roll(by, list(range(len(shape)))).flatten())
    y, nodes = torch.rand(1, 2 * size, 1), torch.arange(2 * size)[None, :, None]
    assert ring.shifted(y, shifts)[0, ring.sources(nodes, shifts).flatten()].equal(y[0])


def test_it_learns_and_its_bands_cover(model):
    new = wave(200, seed=5)
    assert model.ring is not None and error(model, new) < 0.004
    low, high = mno.predict_band(model, new)[-2:]
    assert 0.8 < ((low <= new.y) & (new.y <= high)).double().mean() < 0.99


def test_it_answers_between_its_points_and_at_a_few_of_them(model):
    assert error(model, wave(20, 5, times=[0.1, 0.6], places=np.arange(50) / 52)) < 0.01
    new = wave(3, seed=5)
    whole, some = model(new.alpha, new.u, new.x), torch.tensor([[7, 150], [0, 31], [99, 98]])
    found = model(new.alpha, new.u, new.x[some])  # the modes add up in float32, in another order
    torch.testing.assert_close(found, whole.gather(1, some), atol=2e-6, rtol=0)


def test_its_derivative_is_that_of_the_solution(model):
    new = wave(8, seed=5)
    true = np.fft.irfft(np.fft.rfft(new.y.view(8, 5, 32)) * 2j * np.pi * np.arange(17))
    found = model.derivative(new.alpha, new.u, new.x, (0, 1)).detach().view(8, 5, 32).numpy()
    assert np.linalg.norm(found - true) < 0.03 * np.linalg.norm(true)


def test_it_inverts(model):
    new = wave(1, seed=5)
    found = mno.invert(model, new.u, new.x, new.y, noise=0.01)
    assert float(found.alpha[0]) == pytest.approx(float(new.alpha[0]), rel=0.02)


def test_it_is_saved_and_exported(tmp_path):
    data = wave(300, times=[1])
    data = changed(data, x=data.x[:, 1:], y=torch.stack([data.y, 100 * data.y**2], -1))
    model = mno.fit(data, "modal", steps=3, **QUICK)
    mno.save(model, tmp_path / "model")
    loaded = mno.load(tmp_path / "model")
    assert loaded.ring is not None
    assert loaded(data.alpha, data.u, data.x).equal(model(data.alpha, data.u, data.x))
    assert mno.export(loaded, tmp_path / "model.pt2").error < 1e-4


def test_shuffled_points_and_a_repeated_end_are_shifted_too():
    closed = np.linspace(0, 1, 33)
    data, new = (wave(n, seed, places=closed, sensors=closed) for n, seed in ((600, 0), (50, 5)))
    order = torch.randperm(data.points, generator=torch.Generator().manual_seed(0))
    model = mno.fit(changed(data, x=data.x[order], y=data.y[:, order]), "modal", steps=150, **QUICK)
    assert len(model.ring.others) == 1 and error(model, new) < 0.015


def test_outputs_that_are_tied_to_a_place_are_not_shifted():
    data = wave(600)
    tied = changed(data, y=data.y * torch.sin(2 * torch.pi * data.x[:, 1]) + data.u[:, :1])
    assert survey(tied, torch.arange(600)).ring is None


def test_it_is_affine_in_u_if_the_data_is(tmp_path):
    def linear(tasks, seed):
        rng = np.random.default_rng(seed)
        alpha, sizes = rng.uniform(1, 2, (tasks, 1)), rng.normal(size=(tasks, 20, 3))
        waves = np.sin(np.pi * np.arange(1, 4)[:, None] * PLACES)
        y = 1 + (sizes * np.cos(alpha * np.arange(1, 4))[:, None]) @ waves
        return mno.Dataset(alpha=alpha, u=sizes @ waves, x=PLACES, y=y)

    mno.save(mno.fit(linear(30, 0), "modal", steps=150, progress=False), tmp_path / "model")
    model, new = mno.load(tmp_path / "model"), linear(4, 1)
    found = model(new.alpha[:, None], 10 * new.u, new.x) - 1
    assert (found - 10 * (new.y - 1)).norm() < 0.02 * found.norm()
    found = mno.invert(model, new.u[0, :2], new.x, new.y[0, :2], noise=0.01)
    assert float(found.alpha[0]) == pytest.approx(float(new.alpha[0]), rel=0.02)


def test_it_learns_parameters_alone_on_a_mesh_in_odd_units():
    rng = np.random.default_rng(0)
    mesh, others = rng.random((300, 2)), rng.uniform(0.1, 0.9, (40, 2))

    def runs(count, x):
        alpha = rng.uniform(1, 2, (count, 2))
        y = np.stack([np.sin(alpha @ x.T), 1e-9 * np.cos(alpha[:, :1] * x[:, 1])], -1)
        return mno.Dataset(alpha=alpha, x=x, y=y)

    model, new = mno.fit(runs(500, mesh), "modal", steps=150, **QUICK), runs(20, others)
    errors = (model(new.alpha, None, new.x) - new.y).norm(dim=(0, 1)) / new.y.norm(dim=(0, 1))
    assert errors.max() < 0.002


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
def test_adapting_finds_new_modes_and_keeps_the_old_tasks(model):
    new, test = (wave(n, seed, speeds=(0.2, 0.3), k=5) for n, seed in ((600, 7), (50, 8)))
    adapted = mno.fit(new, copy.deepcopy(model), steps=200, progress=False)
    assert error(adapted, test) < 0.4 * error(model, test) and error(adapted, wave(50, 5)) < 0.01


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
def test_it_adapts_to_runs_at_other_points(model):
    new, test = (wave(40, seed, [0.9], PLACES[::3], speeds=(0.25, 0.3)) for seed in (7, 8))
    adapted = mno.fit(new, copy.deepcopy(model), steps=40, progress=False, forget=True)
    assert error(adapted, test) < 0.5 * error(model, test)


def test_it_learns_from_data_that_stays_on_disk(tmp_path, monkeypatch):
    mno.save_data(wave(600), tmp_path / "data.h5")
    monkeypatch.setattr("mno_ext.data.stream.BUFFER_VALUES", 1 << 16)
    data = mno.load_data(tmp_path / "data.h5", in_memory=False)
    model, history = fit_with_history(data, "modal", steps=100, **QUICK)
    assert history.settings["streamed"] and error(model, wave(40, seed=5)) < 0.03


def test_auto_takes_it_for_many_smooth_runs_repeats_and_resumes(tmp_path):
    data, options = wave(2400), {"steps": 60, "progress": False, "callback": lambda *_: None}
    model, history = fit_with_history(data, **options)
    assert "Chose the modal network" in history.settings["choice"][-1]
    options["checkpoint"] = tmp_path / "checkpoint"
    with pytest.raises(Interrupted):
        mno.fit(data, **options | {"callback": lambda *_: signal.raise_signal(signal.SIGTERM)})
    again = mno.fit(data, resume=True, **options)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_auto_leaves_noisy_outputs_to_a_trunk_that_smooths_them():
    data = wave(2400, times=[0, 1])
    noisy = changed(
        data, y=data.y + 0.03 * torch.tensor(np.random.default_rng(0).normal(size=data.y.shape))
    )
    assert isinstance(mno.fit(noisy, steps=2, progress=False), mno.SeparableMNO)


def test_it_refuses_data_that_has_no_modes():
    data = wave(20)
    with pytest.raises(ValueError, match="same points, with no mask"):
        mno.fit(changed(data, mask=data.y > 0), "modal", steps=1)
    with pytest.raises(ValueError, match="not for the modal model"):
        mno.fit(data, "modal", steps=1, density=0.5)


def test_a_shape_that_few_runs_have_gets_a_mode():
    """Wherever those runs lie, the 16 modes of such simple data must not miss them."""
    alpha, x = torch.rand(2000, 1, generator=torch.Generator().manual_seed(0)), torch.tensor(PLACES)
    usual, rare = torch.sin(2 * torch.pi * x), torch.sin(14 * torch.pi * x)
    for low in (0.1, 0.3, 0.5, 0.7, 0.9):
        y = alpha * usual + (0.004 - (alpha - low).abs()).clamp(min=0) * 100 * rare
        data = mno.Dataset(alpha=alpha, x=x, y=y)
        modes = mno.fit(data, "modal", steps=5, bad_runs="keep", **QUICK).table[:, 0, 1:].double()
        assert (rare - modes @ (modes.T @ rare) / len(x)).abs().max() < 1e-3
