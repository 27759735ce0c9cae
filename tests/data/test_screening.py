import numpy as np
import pytest

import mno_ext as mno
from mno_ext.data import Dataset, load_data, save_arrays
from mno_ext.data.screening import screen
from mno_ext.problems import FAMILIES, generate
from mno_ext.training import fit_with_history
from screening_cases import FAULTS, HONEST, PLAIN, X, bump, grouped, heat, spoilt

TINY = {"steps": 2, "progress": False, "width": 8}


def bad(arrays):
    return screen(Dataset(**arrays)).samples


@pytest.mark.parametrize("kind", HONEST)
def test_honest_data_passes(kind):
    for count in (12,) * (kind in PLAIN) + (100, 400):
        for seed in range(3):
            found = screen(Dataset(**HONEST[kind](np.random.default_rng(seed), count)))
            assert not found.samples, f"{count} runs with seed {seed}: {found}"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_families_pass(family):
    assert not screen(generate(family, tasks=6, inputs=3, seed=0)).samples


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", PLAIN)
def test_exactly_the_spoilt_runs_are_found(kind, fault):
    if (kind, fault) == ("log-uniform parameter", "one -9999") or (
        fault == "u times 1000" and ("amplitudes" in kind or "shared" in kind)
    ):
        return pytest.skip("the honest values reach as far")
    for count in (1, 4, 20):
        rng = np.random.default_rng(count)
        if FAULTS[fault][0] not in (arrays := PLAIN[kind](rng, 100)):
            return pytest.skip("there is no such input")
        arrays, samples = spoilt(arrays, fault, rng, count)
        assert bad(arrays) == samples


@pytest.mark.parametrize("fault", ["one -9999", "times 1000", "over 1000", "zero", "constant"])
def test_one_of_a_dozen_runs_is_found(fault):
    rng = np.random.default_rng(0)
    arrays, samples = spoilt(heat(rng, 12), fault, rng, 1)
    assert bad(arrays) == samples


def test_an_unwritten_end_is_found_in_a_sorted_sweep_and_in_whole_tasks():
    a = np.linspace(0, 1, 100)[:, None]
    for written in (90, 30):
        assert bad({"alpha": a, "x": X, "y": bump(a) * (a < a[written])}) == [*range(written, 100)]
    arrays = grouped(np.random.default_rng(0), 400)
    arrays["y"][45:] = arrays["y"][11] = 0
    assert bad(arrays) == [*range(88, 96), *range(360, 400)]
    arrays = heat(np.random.default_rng(0), 100)
    arrays["alpha"][90:] = arrays["u"][90:] = arrays["y"][90:] = 0
    assert bad(arrays) == [*range(90, 100)]


def test_failures_are_found_beside_honest_zeros_and_in_one_corner():
    rng = np.random.default_rng(0)
    arrays = HONEST["threshold"](rng, 300)
    strong = np.flatnonzero(arrays["alpha"][:, 0] > 0.8)[:3].tolist()
    arrays["y"][strong] = 0
    assert bad(arrays) == strong
    arrays = heat(rng, 300)
    corner = np.flatnonzero(arrays["alpha"] < 0.012).tolist()
    arrays["y"][corner] *= 10 ** rng.uniform(12, 30, (len(corner), 1))
    assert bad(arrays) == corner


def test_celsius_among_kelvin_and_a_mark_in_every_run():
    arrays = PLAIN["kelvin"](np.random.default_rng(0), 100)
    arrays["y"][17] -= 273.15
    assert bad(arrays) == [17]
    arrays["y"][:, 4:9] = -9999
    with pytest.raises(ValueError, match=r"(?s)No run would be left.*--missing"):
        mno.fit(Dataset(**arrays), bad_runs="drop", **TINY)


def test_the_message_uses_the_users_names():
    arrays = heat(np.random.default_rng(0), 30)
    arrays["y"][7, 5] = arrays["alpha"][9] = -9999
    files = {"file": [(f"case_{k}.csv", 1) for k in range(30)]}
    schema = mno.Schema(alpha="nu", u=mno.Quantity("T0", shape=32), x="x", y="T", samples=files)
    data = Dataset(**arrays, schema=schema, source_rows=np.tile(np.arange(32), (30, 1)))
    with pytest.raises(ValueError, match="--bad-runs drop") as raised:
        mno.fit(data, **TINY)
    assert "sample 7 (file case_7.csv): T is -9999 in row 6 " in str(raised.value)
    assert "sample 9 (file case_9.csv): nu is -9999," in str(raised.value)


@pytest.mark.parametrize("in_memory", [True, False])
def test_dropping_gives_the_clean_result_under_the_old_numbers(tmp_path, in_memory):
    arrays = heat(np.random.default_rng(0), 60)
    kept = np.delete(np.arange(60), [3, 20, 47])
    clean = Dataset(**{k: v if k == "x" else v[kept] for k, v in arrays.items()})
    arrays["y"][47] *= 1e6
    arrays["y"][3, 9:], arrays["u"][20, 1] = np.inf, np.nan
    save_arrays(arrays, path := tmp_path / "a.h5")
    with pytest.raises(ValueError, match=r"samples 3 and 20.*cannot be kept"):
        load_data(path, bad_runs="keep")
    with pytest.warns(UserWarning, match="samples 3 and 20"):
        data = load_data(path, in_memory=in_memory, bad_runs="drop")
    with pytest.warns(UserWarning, match="(?s)dropped.*sample 47"):
        model, history = fit_with_history(data, bad_runs="drop", **TINY)
    twin, expected = fit_with_history(clean, **TINY)
    assert history.settings["dropped"] == [3, 20, 47]
    assert history.split.validation.tolist() == kept[expected.split.validation].tolist()
    assert np.allclose(mno.predict(model, clean), mno.predict(twin, clean))
    with pytest.warns(UserWarning, match="(?s)may mislead.*sample 47"):
        assert len(mno.evaluate(model, data).samples) == 58
    split = fit_with_history(data, bad_runs="keep", **TINY)[1].split
    assert 47 in [*split.train, *split.validation]
    with pytest.raises(ValueError, match="bad_runs must be one of"):
        mno.fit(data, bad_runs="ignore", **TINY)


@pytest.mark.parametrize("value", [-1, 0])
def test_a_lost_sign_in_an_output_that_spans_decades(value):
    alpha = np.random.default_rng(0).random((100, 2))
    arrays = {
        "alpha": alpha,
        "x": X,
        "y": 10 ** (4 * alpha[:, :1]) * np.exp(-X * (1 + alpha[:, 1:])),
    }
    arrays["y"][5, 9] = value
    assert bad(arrays) == [5]
    arrays["y"][5] = arrays["y"][5, 0] * abs(X - X[9])  # it falls to zero
    assert bad(arrays) == []


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_mark_among_values_of_its_size_unless_they_are_coarse(dtype):
    arrays = heat(np.random.default_rng(0), 100, 1000)
    arrays["y"] = arrays["y"].astype(dtype)
    run = int(arrays["y"].min(1).argmin())
    arrays["y"][run, 9] = -999
    assert bad(arrays) == [run]
    assert bad(arrays | {"y": arrays["y"].round(1)}) == []
