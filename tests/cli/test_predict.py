"""What `mno predict` takes, and how its rows are matched to those of its input."""

import json
import shutil

import netCDF4
import numpy as np
import pandas
import pytest
import scipy.io

import mno_ext as mno
from named_cases import EVEN, runs, tall

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def cooling(count, seed):
    rates = np.random.default_rng(seed).uniform(0.5, 2, count)
    nu, t, x = (v.ravel() for v in np.meshgrid(rates, EVEN[::8], EVEN[::4], indexing="ij"))
    return pandas.DataFrame({"nu": nu, "x": x, "t": t, "temp": 300 + 20 * np.exp(-nu * t) * x})


def assert_predicted(table):
    """Each row holds what the model gives for that row's own parameter and point."""
    rows = table.dropna()
    data = mno.Dataset(alpha=rows[["nu"]], x=rows[["x", "t"]].to_numpy()[:, None])
    expected = mno.predict(mno.load("run/model.safetensors"), data)
    np.testing.assert_allclose(rows["temp"], expected[:, 0], atol=1e-3)


@pytest.fixture
def trained(mno_shell, tmp_path_factory):
    """The first test trains the model, and the others get a copy."""
    kept = tmp_path_factory.getbasetemp() / "trained on cooling"
    if kept.exists():
        shutil.copytree(kept, ".", dirs_exist_ok=True)
        return mno_shell
    cooling(70, 0).to_csv("a.csv", index=False, sep=";", decimal=",")
    mno_shell("convert a.csv --alpha nu --x x t --y temp --delimiter ; --out data.npz")
    mno_shell.train("data.npz", 20, "--coverage 0.9")
    shutil.copytree(".", kept)
    return mno_shell


@pytest.mark.parametrize("form", ["converted", "as it is", "no outputs", "empty outputs"])
def test_a_tall_tables_rows_keep_their_order(trained, form):
    table = cooling(5, 1).sample(frac=1, random_state=0)
    given = {"no outputs": table.drop(columns="temp"), "empty outputs": table.assign(temp=np.nan)}
    given.get(form, table).to_csv("q.csv", index=False, sep=";" if "s" in form[-2:] else ",")
    if form == "converted":
        trained("convert q.csv --alpha nu --x t x --y temp --out q.npz")
    found = trained.table("q.npz" if form == "converted" else "q.csv")
    assert found["row"].tolist() == list(range(len(table)))
    np.testing.assert_allclose(found[["nu", "x", "t"]], table[["nu", "x", "t"]])
    assert (found["temp_low"] < found["temp"]).all() and (found["temp"] < found["temp_high"]).all()
    assert_predicted(found)


def test_what_was_not_predicted_is_nan(trained):
    table = cooling(5, 1)
    table.loc[3::10, "temp"] = np.nan
    table.to_csv("q.csv", index=False)
    trained("convert q.csv --alpha nu --x x t --y temp --mask-missing --out q.npz")
    assert trained.table("q.npz")["temp_low"].isna().tolist() == table["temp"].isna().tolist()
    trained("predict run q.npz --out y.npz")
    arrays = np.load("y.npz")
    rows = table.to_numpy()[arrays["source_rows"]]
    for name in ("y", "low", "high"):
        assert np.array_equal(np.isnan(arrays[name]), np.isnan(rows[..., 3]))
    np.testing.assert_allclose(np.broadcast_to(arrays["x"], rows[..., 1:3].shape), rows[..., 1:3])


def test_values_that_are_set_and_a_table_of_parameters(trained):
    pandas.DataFrame({"case": ["b", "a", "c"], "nu": [1.5, 0.7, 1.5]}).to_csv(
        "new.csv", index=False
    )
    pandas.DataFrame({"t": [0.3, 0.1], "x": [0.2, 0.9]}).to_csv("points.csv", index=False)
    found = trained.table("new.csv")
    assert found.groupby("sample")["nu"].first().tolist() == [1.5, 0.7, 1.5] and len(found) == 96
    one = trained.table("--set nu=1.5")
    assert found.pop("case").unique().tolist() == ["b", "a", "c"]
    np.testing.assert_allclose(one, found[:32], atol=1e-3)
    later = trained.table("new.csv --set t=0.5,0.6")
    assert set(later["t"]) == {0.5, 0.6} and len(later) == 3 * 2 * 8
    placed = trained.table("points.csv --set nu=1.2")
    assert placed[["nu", "t", "x"]].to_numpy().tolist() == [[1.2, 0.3, 0.2], [1.2, 0.1, 0.9]]
    for table in (found, later, placed):
        assert_predicted(table)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "give DATA"),
        ("--set mu=1", "mu cannot be set; the model takes 'nu', 'x', 't'"),
        ("--set t=1", "needs nu"),
        ("--set nu=fast", "nu takes 1 finite"),
        ("--set nu=1,2", "nu takes 1 finite"),
        ("--set nu=1 nu=2", "twice"),
        ("data.npz --set nu=1", "with its own inputs"),
    ],
)
def test_bad_requests(trained, given, message):
    assert message in trained(f"predict run {given} --out y.csv", 1)


def test_a_solvers_file_without_outputs_or_with_a_value_set(mno_shell):
    arrays = runs(40, 0)
    scipy.io.savemat("a.mat", arrays)
    scipy.io.savemat("inputs.mat", {name: arrays[name] for name in ("nu", "rate", "u0")})
    scipy.io.savemat("fixed.mat", arrays | {"rate": np.full(40, 0.5)})
    mno_shell("convert a.mat --alpha nu rate --u u0 --x x --y T --out data.npz")
    mno_shell.train("data.npz")
    expected = mno_shell.table("data.npz")
    for name in ("a.mat", "inputs.mat"):
        pandas.testing.assert_frame_equal(mno_shell.table(name), expected)
    assert list(expected) == ["sample", "nu", "rate", "x", "T", "unsupported"]
    fixed = mno_shell.table("fixed.mat")
    pandas.testing.assert_frame_equal(mno_shell.table("a.mat --set rate=0.5"), fixed)
    assert "needs T" in mno_shell("evaluate run inputs.mat", 1)


def test_names_of_runs_come_along_and_stay_text(mno_shell, any_model_will_do):
    table = tall(runs(12, 0)).rename(columns={"T": "=T"})
    table.assign(run=[f"=cmd{number}" for number in table["run"]]).to_csv("a.csv", index=False)
    mno_shell("convert a.csv --group run --alpha nu rate --u u0 --x x --y =T --out data.npz")
    mno_shell.train("data.npz", 2)
    found = mno_shell.table("a.csv")
    assert found["run"].tolist() == [f"'=cmd{number}" for number in table["run"]]
    assert list(found)[-2] == "'=T"


def test_a_model_without_names(mno_shell, any_model_will_do):
    arrays = runs(30, 0)
    alpha = np.c_[arrays["nu"], arrays["rate"]]
    np.savez("data.npz", alpha=alpha, x=EVEN, y=arrays["T"])
    np.savetxt("bare.csv", alpha, delimiter=",")
    pandas.DataFrame({"alpha_1": alpha[:, 1], "alpha_0": alpha[:, 0]}).to_csv("titled.csv")
    mno_shell.train("data.npz", more="--model separable")
    expected = mno_shell.table("data.npz")
    assert list(expected) == ["sample", "alpha[0]", "alpha[1]", "x", "y", "unsupported"]
    for name in ("bare.csv", "titled.csv"):
        np.testing.assert_allclose(mno_shell.table(name), expected, atol=1e-6)
    found = mno_shell.table(f"--set alpha={alpha[0, 0]},{alpha[0, 1]}")
    np.testing.assert_allclose(found, expected[:32], atol=1e-5)


def test_a_generated_family_has_names(mno_shell):
    mno_shell("generate klein-gordon --tasks 2 --inputs 2 --out data.npz")
    schema = mno.load_data("data.npz").schema
    assert (schema.columns("alpha"), schema.columns("x")) == (["a1", "a2", "a3"], ["t", "x"])
    assert np.allclose(schema.u[0].sensors["x"], (np.arange(128) + 0.5) / 64)


def train_on_the_kernels(mno_shell):
    with mno.backend("native"):
        mno_shell.train("data.npz", 60)
    return mno_shell("evaluate run data.npz --json")


def test_ckdmip(mno_shell, public_data):
    (path,) = (public_data / "ckdmip").glob("*.nc")
    inputs = ["temperature_hl[input,level]", "mole_fraction_fl[input,channel=:9,layer]"]
    outputs = ["flux_up_sw[input,task,level]", "flux_dn_sw[input,task,level]"]
    for name, step in (("data", 1), ("other", -1)):
        roles = f"--u {' '.join(inputs[::step])} --y {' '.join(outputs[::step])}"
        roles += " --x pressure_hl[input,level]"
        mno_shell(f"convert {path} --alpha mu0[task] {roles} --out {name}.npz")
    report = train_on_the_kernels(mno_shell)
    assert (
        report
        == mno_shell("evaluate run other.npz --json")
        == mno_shell(f"evaluate run {path} --json")
    )
    assert [(c["name"], c["unit"]) for c in json.loads(report)["channels"]] == [
        ("flux_up_sw", "W m-2"),
        ("flux_dn_sw", "W m-2"),
    ]
    found = mno_shell.table(path)
    assert list(found)[:-1] == ["sample", "mu0", "pressure_hl", "flux_up_sw", "flux_dn_sw"]
    pandas.testing.assert_frame_equal(mno_shell.table("other.npz")[list(found)], found)
    with netCDF4.Dataset(path) as file:
        truth = np.asarray(file["flux_dn_sw"][:]).swapaxes(0, 1).ravel()
    assert np.linalg.norm(found["flux_dn_sw"] - truth) < 0.1 * np.linalg.norm(truth)


def test_magnet(mno_shell, public_data):
    (path,) = (public_data / "magnet_hub").glob("*.csv")
    roles = "--u B_t_* --y ploss --labels material"
    mno_shell(f"convert {path} --alpha freq temp material {roles} --out data.npz")
    table = pandas.read_csv(path, dtype=str)
    table.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    mno_shell(f"convert reversed.csv --alpha material temp freq {roles} --out other.npz")
    report = train_on_the_kernels(mno_shell)
    expected = mno_shell.table("data.npz")
    assert list(expected) == ["sample", "freq", "temp", "material", "ploss", "unsupported"]
    assert expected["material"].tolist() == table["material"].tolist()
    for name in ("other.npz", "reversed.csv"):
        assert mno_shell(f"evaluate run {name} --json") == report
        pandas.testing.assert_frame_equal(mno_shell.table(name)[list(expected)], expected)
    table[table["material"].isin(["77", "3E6"])].to_csv("numbers.csv", index=False)
    rows = expected[expected["material"].isin(["77", "3E6"])]
    np.testing.assert_allclose(mno_shell.table("numbers.csv")["ploss"], rows["ploss"], rtol=1e-4)


def test_all_missing_parameters_are_named():
    model = mno.SeparableMNO(3, 1, 1, ranks=(2, 2, 2), width=4)
    model.schema = mno.Schema(alpha=["a", "b", "c"], u=["load"], x=["x"], y=["T"])
    with pytest.raises(ValueError, match="needs a, c, load, which are missing; give them"):
        mno.read_for(model, values={"b": 1.0, "x": 0.5})
