"""Values that encode their own indices must arrive in the right sample, point and channel."""

import itertools
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mno_ext.data import load_data
from mno_ext.data.conversion import Axis, Grid, Request, convert, inspect, parts

RNG = np.random.default_rng(0)
FIELD = RNG.normal(size=(5, 6))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(files, **request):
    """`files` is a dictionary of arrays, or the names of files. A role's arrays part at spaces."""
    if isinstance(files, dict):
        np.savez("in.npz", **files)
        files = ["in.npz"]
    request = {key: v.split() if isinstance(v, str) else v for key, v in request.items()}
    convert(files, "out.npz", Request(**request), overwrite=True)
    return load_data("out.npz")


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.permutations(["task", "input", "t", "x", "channel"]),
    st.integers(1, 2),
    st.sampled_from([1, 100, 10**6]),
)
def test_any_order_of_axes_of_equal_size(monkeypatch, order, stride, block):
    monkeypatch.setattr(parts, "BLOCK_VALUES", block)
    index = dict(zip(order, np.indices([3] * 5), strict=True))
    digits = ["task", "input", "t", "x", "channel"]
    field = sum(index[name] * 10 ** (4 - k) for k, name in enumerate(digits))
    axes = ",".join(order)
    data = converted(
        {"field": field, "nu": np.arange(3), "t": np.arange(4)},
        alpha="nu[task]",
        u=f"field[{axes}]".replace(",t,", ",0,").replace("[t,", "[0,").replace(",t]", ",0]"),
        x="t[t=:-1]",
        y=f"field[{axes}]",
        grids={"x": Grid(0, 2)},
        slices=[Axis("x", slice(None, None, stride))],
    )
    task, number = np.divmod(np.arange(9), 3)
    sample = (10000 * task + 1000 * number)[:, None, None]
    t, x = data.x.numpy().T
    assert np.array_equal(data.alpha[:, 0], task) and set(x) == set(range(0, 3, stride))
    assert np.array_equal(data.y, sample + (100 * t + 10 * x)[:, None] + np.arange(3))
    u = sample + np.arange(3)[:, None] + 10 * np.arange(0, 3, stride)
    assert np.array_equal(data.u, u.reshape(9, -1)) and data.u_parts == (u.shape[-1],) * 3


def test_offsets_grids_and_parts_are_kept():
    arrays = {
        "k": RNG.random((5, 2, 3)),
        "t": 1.7e9 + np.arange(6) / 8,
        "p": FIELD,
        "c": FIELD[:, 0],
    }
    data = converted(arrays, u="k", x="t", y="p")
    assert (data.u_shape, data.u_parts) == ((2, 3), None)
    assert np.array_equal(data.x[:, 0], arrays["t"])
    data = converted(arrays, u="k c", x="t", y="p")
    assert (data.u_shape, data.u_parts) == (None, (6, 1))


def test_a_stride_leaves_default_coordinates_in_place():
    stride = [Axis("i", slice(None, None, 2))]
    data = converted({"a": FIELD}, u="a[sample,i]", y="a[sample,i]", slices=stride)
    assert data.x[:, 0].tolist() == [0, 2 / 6, 4 / 6]


def test_data_for_prediction_needs_no_y():
    data = converted({"a": FIELD}, u="a[sample,i]", grids={"x": Grid(0, 1, 9)})
    assert (len(data), data.points, data.y) == (5, 9, None)


def test_a_square_array_is_refused_with_both_readings_and_each_works():
    arrays = {"a": FIELD[:, :5], "b": 2 * FIELD[:, :5], "grid": np.arange(5)}
    with pytest.raises(ValueError, match="more than one reading") as raised:
        converted(arrays, alpha="grid", y="b")
    results = []
    for line in str(raised.value).splitlines()[1:3]:  # the later ones read an axis as channels
        _, alpha, _, y = shlex.split(line)
        results.append(converted(arrays, alpha=alpha, y=y).y.numpy())
    assert np.array_equal(results, [arrays["b"], arrays["b"].T])


def test_missing_outputs_are_masked_only_on_request(monkeypatch):
    monkeypatch.setattr(parts, "BLOCK_VALUES", 1)
    roles, y = {"u": "a[sample,i]", "y": "b[i,sample]"}, FIELD.T.copy()
    assert converted({"a": FIELD, "b": y}, **roles, mask_missing=True).mask is None
    y[1, 3], y[2, 4] = np.nan, -999
    with pytest.raises(ValueError, match=r"in.npz: b\[1, 3\] is missing; pass --mask-missing"):
        converted({"a": FIELD, "b": y}, **roles)
    data = converted({"a": FIELD, "b": y}, **roles, missing=-999)
    assert (~data.mask).nonzero().tolist() == [[3, 1], [4, 2]]
    with pytest.raises(ValueError, match=r"a\[3, 1\] is missing.*--fill"):
        converted({"a": y.T, "b": y}, **roles, mask_missing=True)
    assert converted({"a": y.T, "b": y}, **roles, mask_missing=True, fill=7).u[3, 1] == 7
    y[0, 0] = np.inf
    with pytest.raises(ValueError, match=r"b\[0, 0\] is infinite"):
        converted({"a": FIELD, "b": y}, **roles, mask_missing=True)


def test_unaligned_rows_in_any_order():
    pairs = [(s, j) for s, j in itertools.product(range(5), range(6)) if j <= s + 1]
    sample, point = RNG.permutation(pairs).T
    arrays = {"branch": FIELD[sample], "trunk": point[:, None], "y": (10 * sample + point)[:, None]}
    data = converted(arrays, u="branch", x="trunk", y="y")
    assert sorted(data.mask.sum(1).tolist()) == [2, 3, 4, 5, 6]
    for u, x, y, mask in zip(data.u, data.x, data.y, data.mask, strict=True):
        number = FIELD.tolist().index(u.tolist())
        assert (y - x[:, 0])[mask].tolist() == [10 * number] * (number + 2)


def test_tall_tables_that_need_more_said():
    rows = [f"{run},1,{x},{run + x / 7},{10 * run + x}" for run in range(3) for x in range(4)]
    Path("a.csv").write_text("\n".join(["run,nu,x,f,p", *rows]))
    with pytest.raises(ValueError, match=r"Either each row is a sample .* --group"):
        converted(["a.csv"], alpha="nu", u="f", x="x", y="p")
    with pytest.raises(ValueError, match=r"p differs between rows 0 and 4.*--group"):
        converted(["a.csv"], alpha="nu", x="x", y="p")
    data = converted(["a.csv"], alpha="nu", u="f", x="x", y="p", group="run")
    assert data.shared_points and data.u.shape == (3, 4) and data.y[2, 3] == 23
    Path("a.csv").write_text("\n".join(["run,nu,x,f,p", *rows[1:]]))
    data = converted(["a.csv"], alpha="nu", u="f", x="x", y="p", group="run")
    assert np.allclose(data.u[1], 1 + data.schema.u[0].sensors["x"] / 7)


def test_labels_keep_their_spelling_and_their_order():
    Path("a.csv").write_text("kind,p\n3E6,1\n77,2\nN87,3\n")
    with pytest.raises(ValueError, match=r"pass --labels kind$"):
        converted(["a.csv"], alpha="kind", y="p")
    with pytest.raises(ValueError, match="holds '77'"):
        converted(["a.csv"], alpha="kind", y="p", labels={"kind": ["3E6", "N87"]})
    labels = {"kind": ["N87", "T37", "77", "3E6"]}
    assert converted(["a.csv"], alpha="kind", y="p", labels=labels).alpha.argmax(1).tolist() == [
        3,
        2,
        0,
    ]
    Path("a.csv").write_text("kind,p\n3E6,1\n77,2\n")  # now they all look like numbers
    assert converted(["a.csv"], alpha="kind", y="p", labels=labels).alpha.argmax(1).tolist() == [
        3,
        2,
    ]


def test_files_with_unequal_numbers_of_samples_and_points():
    np.savez("a.npz", nu=1, u=FIELD[:2], y=FIELD[:2, :3])
    np.savez("b.npz", nu=2, u=FIELD[2:], y=FIELD[2:])
    roles = {"alpha": "nu", "u": "u[sample,i]", "y": "y[sample,j]"}
    with pytest.raises(ValueError, match=r"b\.npz: along j .* 6 points without coordinates"):
        converted(["b.npz", "a.npz"], **roles)
    roles["grids"] = {"j": Grid(0, 1)}
    data = converted(["b.npz", "a.npz"], **roles)
    assert data.alpha[:, 0].tolist() == [1, 1, 2, 2, 2]
    assert data.point_counts().tolist() == [3, 3, 6, 6, 6]
    for arrays, message in [
        ({"u": FIELD, "y": FIELD}, "no nu to go with c.npz: y"),
        ({"nu": 3, "u": FIELD}, "c.npz: nu has no partner"),
        ({"nu": 3, "u": FIELD[:, :4], "y": FIELD}, "c.npz: u has 4 values, but a.npz takes 6"),
    ]:
        np.savez("c.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            converted(["a.npz", "c.npz"], **roles)


def test_a_list_of_parameters_follows_the_numbers_of_the_files():
    np.save("nu", [1, 2, 10])
    for number in (1, 2, 10):
        np.save(f"y{number}", np.full(4, number))
    roles = {"alpha": "nu[file]", "y": "y*[x]"}
    data = converted(["nu.npy", "y1.npy", "y10.npy", "y2.npy"], **roles)
    assert data.alpha[:, 0].tolist() == data.y[:, 0].tolist() == [1, 2, 10]
    with pytest.raises(ValueError, match="as they are given, or in the order of their names"):
        converted(["nu.npy", "y2.npy", "y1.npy", "y10.npy"], **roles)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": "c[sample,x]"}, "no array is named 'c'; there are 'a', 'b', 'g'"),
        ({"y": "b[sample]"}, r"b has shape \(5, 6\), but b\[sample\] names 1 axes"),
        ({"y": "b[x,sample]"}, "a has 5 entries along sample, but b has 6"),
        ({"y": "b[x,x]"}, "two axes the same name"),
        ({"y": "b[sample,9]"}, "picks no entry"),
        ({"y": "b[sample,x=9:]"}, "leaves none"),
        ({"y": "b[sample,x=::-1]"}, "is no axis"),
        ({"y": "b[sample,x] b[sample,0]"}, "lacks the axis x"),
        ({"x": "g[x]"}, "if its last is spare, write x=:-1"),
        ({"x": "g[t]"}, "axis t, which is not one of"),
        ({"u": "a[smaple,i]"}, "no --alpha or --u has it"),
        ({"u": "g", "y": "b"}, "fit no reading"),
        ({"u": ""}, "give --alpha or --u"),
        ({"mask": "b[sample,x]"}, "mask must be boolean"),
        ({"slices": [Axis("t", slice(2))]}, "no axis t to slice"),
        ({"grids": {"t": Grid(0, 1)}}, "--grid names t"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(change, message):
    roles = {"u": "a[sample,i]", "y": "b[sample,x]"}
    with pytest.raises(ValueError, match=message):
        converted({"a": FIELD, "b": FIELD, "g": np.arange(7)}, **roles | change)
    assert [path.name for path in Path().iterdir()] == ["in.npz"]


def test_the_source_is_never_overwritten():
    np.savez("out.npz", a=FIELD)
    with pytest.raises(ValueError, match="one of the files to convert"):
        converted(["out.npz"], u="a[sample,i]", y="a[sample,i]")


@pytest.mark.parametrize(
    "numbers",
    [("0.25", "0.5", "0.75"), ("0.002", "0.01", "0.1"), ("-2", "-1", "1"), ("1e-3", "1e-2", "1")],
)
def test_files_pair_with_a_list_in_the_order_of_their_numbers(numbers):
    values = np.array(numbers, float)
    np.save("params.npy", values)
    for number, value in zip(numbers, values, strict=True):
        np.save(f"sol_{number}.npy", np.full(4, value))
    files = ["params.npy", *sorted(f"sol_{number}.npy" for number in numbers)]
    data = converted(files, alpha="params[file]", y="sol_*[x]")
    np.testing.assert_array_equal(data.alpha[:, 0], data.y[:, 0])


def test_a_number_in_a_name_is_read_whole():
    names = ["nu0p25.npz", "nu1,5.npz", "nu2_001.npz", "nu0_01.npz"]
    for name in names:
        np.savez(name, sol=FIELD[0])
    data = converted(names[:3], alpha="filename@nu", y="sol[x]")
    assert data.alpha[:, 0].tolist() == [0.25, 1.5, 2]
    with pytest.raises(ValueError, match=r"could be 0\.01 or 0"):
        converted(names, alpha="filename@nu", y="sol[x]")
    assert inspect(names).arrays


def test_points_that_are_cut_in_brackets_keep_their_coordinates():
    request = {"u": "a[sample,i]", "y": "a[sample,x=1::2]"}
    assert converted({"a": FIELD}, **request).x[:, 0].tolist() == [1 / 6, 3 / 6, 5 / 6]
    with pytest.raises(ValueError, match=r"all 6 points .* or the 3 that are kept"):
        converted({"a": FIELD}, **request, grids={"x": Grid(0, 1)})
    data = converted({"a": FIELD}, **request, grids={"x": Grid(0, 1, 3)})
    assert data.x[:, 0].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("runs", [("1.1", "1.10"), (10**17 + 1, 10**17 + 2)])
def test_names_of_runs_that_look_like_one_number_stay_apart(runs):
    rows = [f"{runs[k // 2]},1,{k},{k + 5}" for k in range(4)]
    Path("tall.csv").write_text("\n".join(["run,a,x,y", *rows]))
    data = converted(["tall.csv"], group="run[row]", alpha="a", x="x", y="y[row]")
    assert data.y.tolist() == [[5, 6], [7, 8]]


def test_spoilt_numbers_are_not_offered_as_labels():
    Path("wide.csv").write_text("a,y\n1,2\n3,4\nTotal,6\n")
    with pytest.raises(ValueError, match=r"'Total' in line 4$"):
        converted(["wide.csv"], alpha="a", y="y")


def test_plain_hdf5_is_unpacked_like_netcdf():
    with h5py.File("in.h5", "w") as file:
        file["a"] = np.float32([1, -999.9])
        file["a"].attrs["missing_value"] = -999.9
        file["T"] = np.int16([[2, -9999, 4], [6, 8, 10]])
        file["T"].attrs.update(scale_factor=0.5, add_offset=[273.0], _FillValue=np.int16(-9999))
    data = converted(["in.h5"], alpha="a[sample]", y="T[sample,x]", mask_missing=True, fill=7)
    np.testing.assert_array_equal(data.y, [[274, np.nan, 275], [276, 277, 278]])
    assert data.alpha[:, 0].tolist() == [1, 7]
