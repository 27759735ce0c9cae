"""Records that could be misread: held signals, other rates, and inputs without their times."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.cli import main
from mno_ext.training import FitWarning
from mno_ext.training.rollout.records import read_time
from rollout_cases import changed, drifting, error, fit, forced


def switched(count, times, seed=0, *, hold=4, inputs=1, outputs=1, delay=0):
    """A first-order lag under a random switch. Every so many `inputs` and `outputs` are kept."""
    levels = np.random.default_rng(seed).choice([-1.0, 1.0], (count, times))
    u, t = np.repeat(levels, hold, 1)[:, :times], 0.1 * np.arange(times)
    y = lfilter([0] * (1 + delay) + [0.15], [1, -0.85], u)
    schema = mno.Schema(u=mno.Quantity("f", sensors={"t": t[::inputs]}), x="t", y="y")
    return mno.Dataset(u=u[:, ::inputs], x=t[::outputs], y=y[:, ::outputs], schema=schema)


def test_a_held_signal_stays_held_at_a_lower_rate(tmp_path):
    mno.save(fit(switched(20, 41, inputs=2), steps=20, history=1), tmp_path / "model")
    model, data = mno.load(tmp_path / "model"), switched(3, 81, 1, inputs=4)
    assert error(model, data) < 0.01 and error(model, switched(3, 81, 1)) < 0.01
    u = data.u.clone()
    u[:, 10:] *= -1
    assert mno.predict(model, changed(data, u=u))[:, :40].equal(mno.predict(model, data)[:, :40])


def test_outputs_between_steps_are_unsupported_if_the_steps_are_abrupt():
    model = fit(switched(40, 81, hold=3, outputs=4), steps=20, history=1)
    assert not mno.unsupported(model, switched(3, 81, 1, hold=3, outputs=4)).any()
    with pytest.warns(PredictionWarning, match="between the model's steps.* 3 of 3"):
        mno.predict(model, switched(3, 81, 1, hold=3))


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (slice(None, None, 2), slice(None), "21 values without sensors, and there are 41"),
        (slice(6), slice(6), "6 values without sensors"),
        (slice(None), slice(None, None, 10), "41 values without sensors, and there are 5"),
        (slice(40), slice(None, 40, 2), "run on like one signal"),
    ],
)
def test_a_signal_without_times_is_never_taken_for_a_fixed_input(inputs, outputs, message):
    data = forced(30, start=False)
    plain = mno.Dataset(u=data.u[:, inputs], x=data.x[outputs], y=data.y[:, outputs])
    with pytest.raises(ValueError, match=message):
        fit(plain, time=0, steps=1)


def test_with_as_many_places_as_times_only_a_start_is_clear():
    data = changed(drifting(20, 16, modes=2, nodes=16), schema=None)
    assert fit(data, time=1, steps=1, history=1).timing.lead == 0
    with pytest.raises(ValueError, match="If it changes in time"):
        fit(changed(data, u=data.y[:, ::16]), time=1, steps=1)


def test_sensors_under_another_name():
    def named(sensor):
        signal = mno.Quantity("f", sensors={sensor: data.x[:, 0].numpy()})
        return changed(data, schema=mno.Schema(u=signal, x="day", y="y"))

    data = switched(9, 21)
    assert read_time(named("t"), "day").layout == [(1, 1)]
    with pytest.raises(ValueError, match="f lies along d, which has the range of day"):
        fit(named("d"), time="day", steps=1)


def decaying(offsets=0.0):
    first, t = np.geomspace(1, 1e3, 60)[:, None], 0.1 * np.arange(20)
    x = np.broadcast_to(t + offsets, (60, 20))[..., None].copy()
    return mno.Dataset(
        u=first, x=x, y=first * np.exp(-4 * t), schema=mno.Schema(u="y0", x="t", y="y")
    )


def test_records_without_signals_must_start_together():
    with pytest.raises(ValueError, match=r"one record starts at t = 0, and another at 0\.3"):
        fit(decaying(0.3 * (np.arange(60) % 2)[:, None]), steps=1)


def test_the_band_of_a_logarithmic_channel_is_a_factor(tmp_path):
    data = decaying()
    mno.save(fit(data, steps=30, history=1, output_scale="log", coverage=0.8), tmp_path / "model")
    band = mno.predict_band(mno.load(tmp_path / "model"), data)
    assert (band.low > 0.5 * data.y).all() and (band.high < 2 * data.y).all()


def test_a_delay_beyond_the_history_is_reported():
    with pytest.warns(FitWarning, match="give a history that spans it"):
        fit(switched(40, 61, delay=12), steps=10, history=1)


def test_a_call_refuses_a_signal_that_is_plainly_at_another_rate():
    model, data = fit(switched(9, 21), steps=10, history=1), switched(2, 41)
    with pytest.raises(ValueError, match=r"those are 0\.05 apart, but a call takes"):
        model(None, data.u, data.x / 2)
    denser = mno.predict(model, changed(data, x=data.x / 2))
    assert torch.allclose(model(None, data.u[:, :21], data.x / 2), denser, atol=1e-5)


def test_logs_with_dates_for_a_model_of_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, new = switched(9, 21), switched(2, 41, 1)
    np.savez("raw.npz", f=data.u, t=data.x[:, 0], y=data.y)
    assert not main(["convert", "raw.npz", "--u", "f", "--x", "t", "--y", "y", "--out", "data.npz"])
    model = fit(mno.load_data("data.npz"), steps=10, history=1)
    for k, (u, y) in enumerate(zip(new.u.tolist(), new.y.tolist(), strict=True)):
        for name, form in (("time", "{:.1f}"), ("t", f"2024-03-0{k + 1}T10:00:{{:04.1f}}+01:00")):
            rows = [f"{form.format(j / 10)},{u[j]},{y[j]}\n" for j in range(41)]
            (tmp_path / f"{name}{k}.csv").write_text("".join([f"{name},f,y\n", *rows]))
    for name in ("time", "t"):
        found = mno.predict(model, [f"{name}0.csv", f"{name}1.csv"])
        assert torch.allclose(found, mno.predict(model, new), atol=1e-5)
    assert mno.read_for(model, "t0.csv").x.min() == 1709283600


def test_new_records_of_a_rich_state_are_supported_after_few():
    def filtered(count, seed):
        data = switched(count, 21, seed, hold=1)
        y = [lfilter([0, 1], [1, -pole], data.u) for pole in (-0.8, -0.3, 0.3, 0.8)]
        return mno.Dataset(u=data.u, x=data.x, y=np.stack(y, -1))

    model = fit(filtered(12, 0), time=0, steps=10, history=1)
    assert model.trained.reach > 0.6 and not mno.unsupported(model, filtered(10, 1)).any()


def test_starts_that_were_all_zero_are_not_guessed_at():
    data, schema = forced(12, 2, start=False), forced(1, 2).schema
    still = changed(data, u=torch.nn.functional.pad(data.u, (2, 0)), schema=schema)
    model = fit(still, steps=2, history=1)
    moving = changed(still, u=still.u + 0.1 * (torch.arange(still.u_dim) == 1))
    assert not model.start.weights.any() and mno.unsupported(model, moving).all()


def test_records_at_different_times_need_their_own_samples(tmp_path):
    data = switched(3, 21)
    for k in range(3):
        table = np.c_[data.x + 50 * k, data.u[k], data.y[k]]
        np.savetxt(tmp_path / f"{k}.csv", table, delimiter=",", header="t,f,y", comments="")
    roles = ["--u", "f[t]", "--x", "t[t]", "--y", "y[t]", "--out", str(tmp_path / "data.npz")]
    assert not main(["convert", *map(str, sorted(tmp_path.glob("*.csv"))), *roles])
    with pytest.raises(ValueError, match="each record's own samples"):
        read_time(changed(mno.load_data(tmp_path / "data.npz")), "t")
