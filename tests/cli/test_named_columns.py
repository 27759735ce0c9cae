"""Data in another order, at other sensors or in other units: the same numbers, or a refusal."""

import h5py
import netCDF4
import numpy as np
import pandas
import pytest
import torch

import mno_ext as mno
from mno_ext.training import fit_with_history
from named_cases import EVEN, heat, modes, runs, tall

ARRAYS = "--alpha nu[sample] rate[sample] --u u0[sample,x] --x x[x] --y T[sample,x]"
CHEBYSHEV = (1 - np.cos(np.pi * EVEN)) / 2


def wide(path, count, seed, order=("p_nu", "p_rate"), **more):
    alpha = np.random.default_rng(seed).uniform(0.1, 2, (count, 2))
    columns = dict(zip(("p_nu", "p_rate"), alpha.T, strict=True))
    outputs = {f"y_{j}": y for j, y in enumerate(heat(alpha, np.ones((count, 3)), EVEN[::4]).T)}
    pandas.DataFrame({name: columns[name] for name in order} | more | outputs).to_csv(
        path, index=False
    )


def test_parameter_columns_in_another_order(mno_shell):
    options = "--alpha p_*[sample,p] --y y_*[sample,x]"
    wide("a.csv", 40, 0), wide("same.csv", 20, 1), wide("swapped.csv", 20, 1, ("p_rate", "p_nu"))
    for name in ("same", "swapped"):
        mno_shell(f"convert {name}.csv {options} --out {name}.npz")
        mno_shell(f"convert a.csv {name}.csv {options} --out both-{name}.npz")
    assert np.array_equal(np.load("both-same.npz")["alpha"], np.load("both-swapped.npz")["alpha"])
    mno_shell.train("both-swapped.npz")
    errors = {mno_shell.error(name) for name in ("same.npz", "swapped.npz", "swapped.csv")}
    assert len(errors) == 1 and errors.pop() < 0.3

    wide("other.csv", 20, 1, ["p_nu"], p_mass=np.ones(20))
    assert "lacks p_rate, and has p_mass" in mno_shell("evaluate run other.csv", 1)
    assert "other.csv: alpha" in mno_shell(f"convert a.csv other.csv {options} --out c.npz", 1)


def test_labels_are_matched_by_name(mno_shell, any_model_will_do):
    options = "--alpha p_nu metal --y y_*[sample,x] --labels metal"
    for name, labels in {"a": "alu tin zinc", "b": "zinc alu", "c": "alu brass zinc"}.items():
        wide(f"{name}.csv", 30, 0, metal=np.resize(labels.split(), 30))
        mno_shell(f"convert {name}.csv {options} --out {name}.npz")
    mno_shell(f"convert b.csv {options} alu tin zinc --out listed.npz")
    mno_shell.train("a.npz")
    assert mno_shell.error("b.npz") == mno_shell.error("listed.npz") == mno_shell.error("b.csv")
    for name in ("c.npz", "c.csv"):
        assert "'brass'" in mno_shell(f"evaluate run {name}", 1)
    assert mno_shell.table("--set metal=tin p_nu=1")["metal"].eq("tin").all()


def test_input_fields_and_channels_in_another_order(mno_shell):
    c, d = np.random.default_rng(0).uniform(-1, 1, (2, 60, 3))
    fields = {"ic": modes(c, EVEN), "force": modes(d, EVEN[::2]), "T": modes(c + d, EVEN)}
    np.savez("a.npz", **fields, p=100 * modes(c, EVEN))
    ic, force, t, p = "ic[sample,s]", "force[sample,k]", "T[sample,x]", "p[sample,x]"
    mno_shell(f"convert a.npz --u {ic} {force} --y {t} {p} --out same.npz")
    mno_shell(f"convert a.npz --u {force} {ic} --y {p} {t} --out swapped.npz")
    mno_shell.train("same.npz", more="--coverage 0.5")
    assert mno_shell("evaluate run same.npz --json") == mno_shell("evaluate run swapped.npz --json")
    model = mno.load("run/model.safetensors")
    for one, other in zip(
        *(mno.predict_band(model, f"{n}.npz") for n in ("same", "swapped")), strict=True
    ):
        assert torch.equal(one, other.flip(-1))
    assert list(mno_shell.table("swapped.npz"))[2:5] == ["p", "T", "p_low"]


@pytest.mark.parametrize("is_tall", [False, True])
def test_an_input_at_other_sensors_is_interpolated(mno_shell, is_tall):
    def converted(*sets, status=0):
        names = [f"{number}.{'csv' if is_tall else 'npz'}" for number in range(len(sets))]
        for name, arrays in zip(names, sets, strict=True):
            tall(arrays).to_csv(name, index=False) if is_tall else np.savez(name, **arrays)
        roles = "--group run --alpha nu rate --u u0 --x x --y T" if is_tall else ARRAYS
        return mno_shell(f"convert {' '.join(names)} {roles} --out data.npz --overwrite", status)

    converted(runs(100, 0), runs(100, 2, CHEBYSHEV))
    expected = np.vstack([runs(100, seed)["u0"] for seed in (0, 2)])
    assert abs(np.load("data.npz")["u"] - expected).max() < 2e-3
    mno_shell.train("data.npz", 150)
    converted(runs(30, 1))
    usual = mno_shell.error("data.npz")
    for x in (EVEN[::-1], CHEBYSHEV, np.linspace(0, 1, 75)):
        converted(runs(30, 1, x))
        assert mno_shell.error("data.npz") == pytest.approx(usual, rel=0.2)
        assert mno_shell.error("0.csv" if is_tall else "0.npz") == mno_shell.error("data.npz")

    # Half the record at twice the rate has as many values.
    for x, message in ((EVEN / 2, "do not cover x from 0 to 1"), (EVEN[::4] * 31 / 28, "resolve")):
        converted(runs(30, 1, x))
        assert "u0 does not suit the model" in (said := mno_shell("evaluate run data.npz", 1))
        assert message in said and message in converted(runs(9, 0), runs(9, 1, x), status=1)
    assert "would be lost" in converted(
        runs(9, 0, EVEN / 2), runs(9, 1, np.linspace(0, 1, 99)), status=1
    )


def test_sensors_that_differ_in_every_run_are_moved_onto_common_ones(mno_shell, any_model_will_do):
    sets = [runs(1, seed, EVEN * (1 + seed / 10)) for seed in range(12)]
    for number, arrays in enumerate(sets):
        np.savez(f"{number:02}.npz", **arrays)
    files = " ".join(f"{number:02}.npz" for number in range(12))
    mno_shell(f"convert {files} {ARRAYS} --out data.npz")
    assert mno.load_data("data.npz").schema.u[0].transfer["loss"] < 0.01
    mno_shell.train("data.npz")
    assert mno_shell.error(files) == mno_shell.error("data.npz")
    assert mno_shell.table("03.npz 01.npz")["file"].unique().tolist() == ["01.npz", "03.npz"]


@pytest.mark.parametrize("way", ["--grid s=0:1", "--sensors-at at[s]"])
def test_sensors_of_their_own(mno_shell, way):
    for name, count in (("a", 32), ("b", 50)):
        arrays = runs(20, 0) | {"u0": runs(20, 0, at := np.linspace(0, 1, count))["u0"], "at": at}
        np.savez(name, **arrays)
    mno_shell(
        f"convert a.npz {ARRAYS.replace('u0[sample,x]', 'u0[sample,s]')} {way} --out data.npz"
    )
    mno_shell.train("data.npz")
    assert mno_shell.error("b.npz") == pytest.approx(mno_shell.error("a.npz"), rel=1e-2)


def test_made_up_coordinates_at_another_resolution_are_refused(mno_shell):
    alpha = np.random.default_rng(0).uniform(0.1, 1, (60, 2))
    roles = "--alpha p[sample,p] --y sol[sample,x]"
    for count in (33, 129):
        np.savez(
            f"{count}.npz", p=alpha, sol=heat(alpha, np.ones((60, 3)), np.linspace(0, 1, count))
        )
        for name, grid in (("plain", ""), ("grid", "--grid x=0:1")):
            mno_shell(f"convert {count}.npz {roles} {grid} --out {name}{count}.npz")
    mno_shell.train("plain33.npz")
    assert mno_shell.error("33.npz") == mno_shell.error("plain33.npz")
    for name in ("plain129.npz", "129.npz", "grid129.npz", "grid33.npz"):
        assert "--grid x=START:STOP" in mno_shell(f"evaluate run {name}", 1)
    unnamed = mno.load("run/model.safetensors")
    unnamed.schema = mno.Schema.unnamed(alpha=2, x=1, y=1)
    assert mno.evaluate(unnamed, "plain33.npz").rmse < 1
    with pytest.raises(ValueError, match="129 points without coordinates"):
        mno.evaluate(unnamed, "plain129.npz")
    mno_shell.train("grid33.npz", 150, "--overwrite")
    assert mno_shell.error("129.npz") < 1.5 * mno_shell.error("33.npz") < 0.03


def test_points_that_are_named_columns_keep_their_names(mno_shell):
    a = np.linspace(1, 2, 30)
    table = pandas.DataFrame({"a": a, "T_in": a, "T_mid": 2 * a, "T_out": 5 * a})
    table.to_csv("a.csv", index=False), table.iloc[:, ::-1].to_csv("b.csv", index=False)
    mno_shell("convert a.csv --alpha a[sample] --y T_*[sample,place] --out data.npz")
    mno_shell.train("data.npz")
    assert mno_shell.error("b.csv") == pytest.approx(mno_shell.error("a.csv"), rel=1e-4)
    assert mno_shell.table("--set a=1.5")["place"].tolist() == ["T_in", "T_mid", "T_out"]


def test_times_are_joined_on_one_epoch_and_other_units_are_refused(mno_shell):
    def day(name, since, step, unit="K"):
        with netCDF4.Dataset(name, "w") as file:
            file.createDimension("time", 3), file.createDimension("x", 4)
            time, v = (
                file.createVariable("time", "f4", "time"),
                file.createVariable("v", "f4", ("time", "x")),
            )
            time.units, v.units = since, unit
            time[:], v[:] = np.array([0, 6, 12]) * step, np.ones((3, 4))

    day("0.nc", "hours since 2020-01-01", 1), day("1.nc", "minutes since 2020-01-02", 60)
    line = "convert 0.nc 1.nc --alpha time[sample] --y v[sample,x] --out t.npz --overwrite"
    mno_shell(line)
    assert np.load("t.npz")["alpha"].ravel().tolist() == [0, 6, 12, 24, 30, 36]
    day("1.nc", "minutes since 2020-01-02", 60, "degC")
    assert "1.nc: v is in degC, but 0.nc has it in K" in mno_shell(line, 1)
    day("1.nc", "minutes since 2020-01-02", 60, "kelvin")
    mno_shell(f"{line} --unit v=K")


def test_unsigned_values_in_hdf5(mno_shell):
    with h5py.File("packed.h5", "w") as file:
        file["a"], file["v"] = np.arange(5.0), np.tile(np.array([1, 100, -30000], "i2"), (5, 1))
        file["v"].attrs.update(_Unsigned="true", scale_factor=np.float32(0.5))
    mno_shell("convert packed.h5 --alpha a[sample] --y v[sample,x] --out p.npz")
    assert np.load("p.npz")["y"][0].tolist() == [0.5, 50, 17768]


def test_units_in_titles_and_renaming(mno_shell, any_model_will_do):
    table = tall(runs(30, 0)).drop(columns=["u0", "run"])
    table.rename(columns={"nu": "nu [m2/s]", "T": "T (K)"}).to_csv("a.csv", index=False)
    table.rename(columns={"nu": "nu [cm2/s]"}).to_csv("other.csv", index=False)
    table.rename(columns={"nu": "viscosity"}).to_csv("renamed.csv", index=False)
    table.to_csv("plain.csv", index=False)
    mno_shell("convert a.csv --alpha 'nu [m2/s]' rate --x x --y 'T (K)' --unit x=m --out data.npz")
    assert "samples of T (K)" in mno_shell.train("data.npz")
    assert mno.load("run/model.safetensors").schema.titles("x") == ["x [m]"]
    assert "is in cm2/s, but the model has it in m2/s" in mno_shell("evaluate run other.csv", 1)
    assert "needs nu [m2/s]" in mno_shell("evaluate run renamed.csv", 1)
    line = "convert renamed.csv --alpha rate viscosity --x x --y T --out b.npz --rename"
    assert "--rename names visc," in mno_shell(f"{line} visc=nu", 1)
    mno_shell(f"{line} viscosity=nu")
    assert mno_shell.error("b.npz") == mno_shell.error("plain.csv") == mno_shell.error("a.csv")


def test_two_fields_on_one_grid_are_channels_of_the_convolutions(mno_shell, any_model_will_do):
    a, b = np.random.default_rng(0).random((2, 20, 16, 16))
    np.savez("a.npz", a=a, b=b, y=(a * b).mean((1, 2)))
    mno_shell("convert a.npz --u a[sample,i,j] b[sample,i,j] --y y[sample] --out data.npz")
    mno_shell.train("data.npz", 2)
    branch = mno.load("run/model.safetensors").u_branch
    seen = []
    branch.convolutions[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    branch(mno.load_data("data.npz").u.float())
    assert np.allclose(seen[0], np.stack([a, b], 1))


def test_every_use_of_a_model_aligns_its_data(mno_shell):
    (
        np.savez("a.npz", **runs(90, 0)),
        np.savez("b.npz", **runs(30, 1)),
        np.savez("c.npz", **runs(30, 1, EVEN[::-1])),
    )
    mno_shell(f"convert a.npz {ARRAYS} --out data.npz")
    mno_shell(f"convert b.npz {ARRAYS} --out same.npz")
    swapped = ARRAYS.replace("nu[sample] rate[sample]", "rate[sample] nu[sample]")
    mno_shell(f"convert c.npz {swapped} --out other.npz")
    mno_shell.train("data.npz")
    found = []
    for name in ("same.npz", "other.npz"):
        model, data = mno.load("run/model.safetensors"), mno.load_data(name)
        width = mno.calibrate(model, data).half_width
        mno_shell(f"invert run {name} --noise 0.1 --starts 1 --out alpha.npz --overwrite")
        adapted, history = fit_with_history(data, model, steps=3, progress=False)
        assert adapted.schema.columns("alpha") == ["nu", "rate"]
        # The optimiser's first steps magnify rounding, so compare the loss that they start from.
        first = np.log(history.records[0].validation_loss)
        found.append([width, np.load("alpha.npz")["alpha"], first])
    for one, other in zip(*found, strict=True):
        np.testing.assert_allclose(one, other, atol=0.02)
