"""A solver's files, read for a model, against what `convert` makes of them."""

import h5py
import numpy as np
import pandas
import pytest
import scipy.io
import torch
import xarray

import mno_ext as mno
from mno_ext.data.conversion import Axis, Grid, Request, convert
from named_cases import EVEN, runs, tall

ARRAYS = {"alpha": "nu[sample] rate[sample]", "u": "u0[sample,x]", "x": "x[x]", "y": "T[sample,x]"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(*paths, **request):
    request = {key: v.split() if isinstance(v, str) else v for key, v in request.items()}
    convert(paths, "data.npz", Request(**request), overwrite=True)
    return mno.load_data("data.npz")


def model_of(*paths, **request):
    """All that reading needs of a model: its schema and its points."""
    data = converted(*paths, **request)
    model = mno.Surrogate(data.alpha_dim, data.u_dim, data.x_dim, data.channels)
    model.schema, model.points = data.schema, data.x.double() if data.shared_points else None
    return model, data


def assert_same(found, expected, names="alpha u x"):
    for name in names.split():
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), check_dtype=False)


def evolving(count=6):
    arrays = runs(count, 0)
    return arrays, np.stack([arrays["u0"], arrays["T"]], 1)


def pdebench():
    with h5py.File("a.h5", "w") as file:
        file.update({"tensor": evolving()[1], "t": [0, 1, 2], "x": EVEN})
        file.attrs["Nu"] = 0.1
    roles = {"alpha": "@Nu", "u": "tensor[sample,0,x]", "x": "t[t=:-1] x[x]"}
    return ["a.h5"], roles | {
        "y": "tensor[sample,t,x]",
        "slices": [Axis("x", slice(None, None, 4))],
    }


def groups():
    with h5py.File("a.h5", "w") as file:
        for number, field in enumerate(evolving()[1]):
            file.update({f"{number}/data": np.stack([field, -field], -1), f"{number}/x": EVEN})
            file[f"{number}"].attrs["nu"] = number / 7
    roles = {"alpha": "*@nu", "u": "*/data[0,x,channel]", "x": "*/x[x]"}
    return ["a.h5"], roles | {"y": "*/data[t,x,channel]"}


def initial_rows():
    arrays, fields = evolving()
    frames = [tall(arrays | {"T": fields[:, t]}).assign(t=t) for t in (0, 1)]
    pandas.concat(frames).to_csv("a.csv", index=False)
    roles = {"group": "run", "alpha": "nu", "u": "T", "x": "t x", "y": "T"}
    return ["a.csv"], roles | {"sensors": ("t", 0.0)}


def a_file_a_run():
    arrays = runs(4, 0)
    np.save("params.npy", np.c_[arrays["nu"], arrays["rate"]]), np.save("grid.npy", EVEN)
    for k in range(4):
        np.save(f"rhs_{k}.npy", arrays["u0"][k]), np.save(f"sol_{k}.npy", arrays["T"][k])
    paths = ["params.npy", "grid.npy", *(f"{n}_{k}.npy" for n in ("rhs", "sol") for k in range(4))]
    return paths, {"alpha": "params[file,p]", "u": "rhs_*[x]", "x": "grid[x]", "y": "sol_*[x]"}


@pytest.mark.parametrize("layout", [pdebench, groups, initial_rows, a_file_a_run])
def test_the_training_files_are_read_as_they_were_converted(layout):
    paths, request = layout()
    model, data = model_of(*paths, **request)
    assert_same(mno.read_for(model, paths), data)
    assert_same(mno.read_for(model, paths, outputs=True), data, "alpha u x y")


def test_a_grid_is_stretched_only_if_its_ends_are_the_domains():
    (
        np.savez("a.npz", **runs(3, 0, np.arange(16) / 16)),
        np.savez("b.npz", **runs(3, 0, EVEN * 31 / 32)),
    )
    roles = ARRAYS | {"x": ""}
    model, data = model_of("a.npz", **roles, grids={"x": Grid(0, 0.9375)})
    with pytest.raises(ValueError, match="--grid x=START:STOP"):
        mno.read_for(model, "b.npz", outputs=True)
    assert_same(mno.read_for(model, "b.npz", grids={"x": Grid(0, 31 / 32)}), data, "u")
    np.savez("c.npz", **{k: v for k, v in np.load("a.npz").items() if k != "T"})
    assert_same(mno.read_for(model, "c.npz"), data)
    model, _ = model_of("a.npz", **roles, grids={"x": Grid(0, 1)})
    assert mno.read_for(model, "b.npz").x[-1] == 1


def test_netcdf_dimensions_in_another_order():
    field = np.random.default_rng(0).random((3, 5, 5))
    dims = ("run", "x", "y")
    file = xarray.Dataset(
        {"k": (dims, field), "p": (dims, 2 * field)}, {"x": EVEN[:5], "y": EVEN[:5]}
    )
    file.to_netcdf("a.nc"), file.transpose("y", "run", "x").to_netcdf("b.nc")
    roles = {"u": "k[sample,x,y]", "x": "x[x] y[y]", "y": "p[sample,x,y]"}
    model, data = model_of("a.nc", **roles)
    found = mno.read_for(model, "b.nc", outputs=True)
    order = np.lexsort(found.x.T.flip(0).numpy())
    assert torch.equal(found.u, data.u) and torch.equal(found.y[:, order], data.y)
    assert torch.equal(converted("a.nc", "b.nc", **roles).u[3:], data.u)


def test_a_set_coordinate_leaves_the_sensors_where_they_are():
    np.savez("a.npz", **runs(3, 0)), np.savez("b.npz", **runs(3, 0, EVEN[::-1]))
    model, data = model_of("a.npz", **ARRAYS)
    found = mno.read_for(model, "b.npz", {"x": [0.25]})
    assert_same(found, data, "alpha u")
    assert found.x.tolist() == [[0.25]]


def test_slices_choose_neither_samples_nor_the_points_of_a_query():
    arrays = runs(8, 0)
    np.savez("a.npz", **arrays)
    slices = [Axis("sample", slice(None, None, 2)), Axis("x", slice(None, None, 2))]
    model, _ = model_of("a.npz", **ARRAYS, slices=slices)
    assert len(mno.read_for(model, "a.npz", outputs=True)) == 8
    np.savez("b.npz", nu=arrays["nu"], rate=arrays["rate"], u0=arrays["u0"][:, ::2], x=EVEN[::2])
    found = mno.read_for(model, "b.npz")
    assert np.array_equal(found.u, arrays["u0"][:, ::2]) and found.points == 16


def test_rounding_and_order_do_not_make_sensors_move():
    sets = [runs(1, k, (EVEN + 1e-9 * k)[:: (-1) ** k]) for k in range(10)]
    for k, arrays in enumerate(sets):
        np.savez(f"{k}.npz", **arrays)
    data = converted(*(f"{k}.npz" for k in range(10)), **ARRAYS)
    assert np.allclose(data.u, [runs(1, k)["u0"][0] for k in range(10)], atol=1e-6)


def test_one_sample_in_a_matlab_file():
    scipy.io.savemat("a.mat", runs(5, 0)), scipy.io.savemat("b.mat", one := runs(1, 1))
    model, _ = model_of("a.mat", **ARRAYS)
    assert np.array_equal(mno.read_for(model, "b.mat", outputs=True).y, one["T"])


def test_a_stated_unit_does_not_overrule_a_new_files_own():
    table = tall(runs(4, 0))
    table.to_csv("a.csv", index=False)
    table.rename(columns={"nu": "nu [St]"}).to_csv("b.csv", index=False)
    model, _ = model_of("a.csv", alpha="nu", x="x", y="T", units={"nu": "m2/s", "x": "m"})
    with pytest.raises(ValueError, match="is in St, but the model has it in m2/s"):
        mno.read_for(model, "b.csv")
    with pytest.raises(ValueError, match="the model has it in m"):
        mno.read_for(model, values={"nu": 1, "x [mm]": 5})


def test_tables_for_a_model_of_a_tall_one():
    table = tall(runs(4, 0))
    table.to_csv("a.csv", index=False)
    model, data = model_of("a.csv", group="run", alpha="nu", x="x", y="T", mask_missing=True)
    for other in (table.drop(columns="T"), table.assign(T=np.nan)):
        other.to_csv("b.csv", index=False)
        assert_same(found := mno.read_for(model, "b.csv"), data, "alpha x")
        assert found.mask is None
    pandas.DataFrame({"nu": [0.2, 0.3], "X": [0.5, 0.6]}).to_csv("c.csv", index=False)
    assert mno.read_for(model, "c.csv", {"x": 1}).x.tolist() == [[1]]
    with pytest.warns(UserWarning, match="has no x, so the training points .* 'X' are not read"):
        assert mno.read_for(model, "c.csv").points == 32
    uneven = pandas.DataFrame({"nu": np.r_[np.zeros(500), 1:501], "x": np.linspace(0, 1, 1000)})
    uneven.to_csv("d.csv", index=False)
    assert mno.read_for(model, "d.csv").source_rows.ravel().tolist() == list(range(1000))


def test_entries_of_an_array_and_numbered_columns_keep_their_meaning():
    np.savez("a.npz", p=np.random.default_rng(0).random((5, 2)), y=np.ones((5, 3)))
    model, data = model_of("a.npz", alpha="p[sample,p]", y="y[sample,x]")
    swapped = converted("a.npz", alpha="p[sample,1] p[sample,0]", y="y[sample,x]")
    assert_same(swapped.aligned_to(model.schema), data)
    model, _ = model_of("a.npz", alpha="p[sample,0]", y="y[sample,x]")
    with pytest.raises(ValueError, match=r"lacks p\[0\], and has p\[1\]"):
        converted("a.npz", alpha="p[sample,1]", y="y[sample,x]").aligned_to(model.schema)
    for name, places in (("a", (0, 0.5, 1)), ("b", (0.5, 0.75, 1))):
        columns = {"k": [1.5, 2.5]} | {f"T_{at}": [1.5, 2.5] for at in places}
        pandas.DataFrame(columns).to_csv(f"{name}.csv", index=False)
    model, _ = model_of("a.csv", alpha="k[sample]", y="T_*[sample,x]")
    with pytest.raises(ValueError, match=r"the point 0\.75, unknown"):
        mno.read_for(model, "b.csv", outputs=True).aligned_to(model.schema)


def test_words_in_parentheses_tell_columns_apart():
    columns = {"T (inlet)": [1.5, 2.5], "T (outlet)": [3.5, 2.5], "p [Pa]": [1.5, 0.5]}
    pandas.DataFrame(columns).to_csv("a.csv", index=False)
    alpha, rename = ["T (inlet)", "T (outlet)"], {"T (inlet)": "Tin"}
    data = converted("a.csv", alpha=alpha, y="p", rename=rename, units={"T (outlet)": "K"})
    assert data.schema.titles("alpha")[1:] + data.schema.titles("y") == ["T (outlet) [K]", "p [Pa]"]
    assert data.schema.columns("alpha")[0] == "Tin"
