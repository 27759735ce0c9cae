"""COMSOL's and ParaView's exports, and pairs of tables, get the right command or none."""

from pathlib import Path

import numpy as np
import pandas
import pytest

from layout_cases import assert_holds, doubt, grid, inspected, proposed, save_comsol
from mno_ext.data.conversion import inspect

pytestmark = pytest.mark.usefixtures("mno_shell")
RNG = np.random.default_rng(0)
XY = RNG.random((9, 2))
NODES = {"x": XY[:, 0], "y": XY[:, 1]}
Y = RNG.normal(size=(4, 9, 2))  # (sample, point, channel)


def test_comsol_files_that_differ_in_a_number(mno_shell):
    for a, y in zip((2, 4, 6, 8), Y, strict=True):
        save_comsol(f"box_a{a}.dat", NODES, {"a.u1 (m/s) @ Re=50": y[:, 0], "p @ Re=50": y[:, 1]})
    data = proposed()
    assert_holds(data, alpha=[2, 4, 6, 8], x=XY, y=Y)
    assert data.schema.titles("x") == ["x [m]", "y [m]"]
    assert data.schema.titles("y") == ["a.u1 (m/s)", "p"] and data.schema.columns("alpha") == ["a"]


@pytest.mark.parametrize("delimiter", " ,;")
def test_a_comsol_sweep_over_time(delimiter):
    y, tasks = RNG.normal(size=(3, 2, 9, 2)), [(1, 0.5), (1, 2e-5), (30, 0.5)]
    columns = {
        f"{name} @ {2 * s + step + 1}: t={t} s, k={k} W/(m*K), h={h} m": y[s, step, :, c]
        for s, (k, h) in enumerate(tasks)
        for step, t in enumerate([0, 0.25])
        for c, name in enumerate(["ht.Tvar (K)", "d(T,x)/T0 (1/m)"])
    }
    save_comsol("sweep.txt", NODES | {"z": np.full(9, 0.1)}, columns, delimiter)
    data = proposed()
    x = np.hstack([np.repeat([[0], [0.25]], 9, 0), np.tile(XY, (2, 1))])
    order = np.arange(18).reshape(2, 9).T.ravel()
    assert_holds(data, alpha=tasks, x=x[order], y=y.swapaxes(1, 2))
    assert data.schema.titles("alpha") == ["k [W/(m*K)]", "h [m]"]
    assert data.schema.columns("y") == ["ht.Tvar (K)", "d(T,x)/T0 (1/m)"]


def test_comsol_solutions_with_their_own_times_and_points_outside():
    columns = {"T @ t=0, k=1": Y[0, :, 0], "T @ t=1, k=1": Y[1, :, 0], "T @ t=0.5, k=2": Y[2, :, 0]}
    save_comsol("a.txt", NODES, {name: [np.nan, *y[1:]] for name, y in columns.items()})
    data = proposed()
    assert data.alpha.tolist() == [[1], [2]] and data.mask.sum(1).tolist() == [16, 8]
    np.testing.assert_array_equal(data.y[1][data.mask[1]], Y[2, 1:, 0])
    assert (data.x[1][data.mask[1]][:, 0] == 0.5).all()


def test_comsol_names_that_repeat_the_titles_and_a_field_that_is_complex_in_one_file():
    p = Y[:3, :, 0] + 1j * Y[:3, :, 1] * np.arange(3)[:, None]
    for f, values in zip((1, 2, 50), p, strict=True):
        save_comsol(f"f{f}kHz.txt", NODES, {f"acpr.p_t (Pa) @ freq={f}000": values})
    data = proposed()
    assert_holds(data, alpha=[1e3, 2e3, 5e4], x=XY, y=np.stack([p.real, p.imag], -1))
    assert data.schema.columns("y") == ["acpr.p_t.real (Pa)", "acpr.p_t.imag (Pa)"]


def test_one_comsol_solution_over_time():
    save_comsol("a.dat", {"X": XY[:, 0]}, {f"u (1) @ t={k / 10:g}": Y[k, :, 0] for k in range(4)})
    data = proposed()
    assert_holds(data, alpha=[0, 0.1, 0.2, 0.3], x=XY[:, 0], y=Y[..., 0])
    assert data.schema.columns("alpha") == ["t"]


def test_a_real_comsol_export(public_data):
    path = public_data / "pinnacle/burgers1d.dat"
    Path("b.dat").write_bytes(path.read_bytes())
    table = np.loadtxt(path, comments="%", encoding="utf-8")
    assert_holds(proposed(), alpha=np.arange(11) / 10, x=table[:, 0], y=table[:, 1:].T)


def test_comsol_columns_can_still_be_named_by_their_titles(mno_shell):
    save_comsol("a.csv", NODES, {f"T @ k={k}": Y[k, :, 0] for k in range(4)}, ",")
    arrays = "--alpha 'T @ k=*@header[sample]' --x 'x[p]' --y 'T @ k=*[p,sample]'"
    assert "(4, 9)" in mno_shell(f"convert a.csv {arrays} --out a.npz")


@pytest.mark.parametrize(
    "titles", [["u @ lambda=1", "u @ lambda=4"], ["u @ freq=1+2i", "u @ freq=3"], ["Height"], ["T"]]
)
def test_comsol_exports_that_leave_a_doubt(titles):
    for run in (1, 2):
        save_comsol(f"run{run}.txt", NODES, dict.fromkeys(titles, Y[run, :, 0]))
    doubt()


def paraview(path, columns, mark=":"):
    points = {f"Points{mark}{k}": at for k, at in enumerate([*XY.T, 0 * XY[:, 0]])}
    pandas.DataFrame(columns | points).to_csv(path, index=False, quoting=2)


def fields(y, mark=":"):
    return {f"U{mark}0": y[:, 0], f"U{mark}1": y[:, 1]}


@pytest.mark.parametrize(
    ("pattern", "alpha"),
    [
        ("speed{:.2f}.csv", [0.2, 0.21, 0.3, 1]),
        ("{}.csv", [0.5, 1.5, 2, 10]),
        ("aoa{}_v2.csv", [0, 5, 10, -5]),
        ("case_3_{}.csv", [0.25, 0.5, 0.75, 1.25]),
        ("data_{}.csv", [100, 200, 400, 800]),
        ("Re{}/slice.csv", [100, 200, 400, 800]),
        ("run{1}_Re{0}.csv", [800, 100, 400, 200]),
    ],
)
def test_paraview_files_that_differ_in_a_number(pattern, alpha):
    for k, (a, y) in enumerate(zip(alpha, Y, strict=True)):
        (path := Path(pattern.format(a, k))).parent.mkdir(exist_ok=True)
        paraview(path, fields(y))
    data = proposed()
    assert_holds(data, alpha=alpha, x=XY, y=Y)
    assert data.schema.columns("x") == ["Points:0", "Points:1"]


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["run1", "run2", "run3"], "--key"),
        (["data_0", "data_1", "data_2"], "--key"),
        (["1", "2", "3"], "--key"),
        (["steel_T300", "steel_T400", "brass_T300"], "--key"),
        (["Re-100", "Re-200", "Re-400"], "minus sign"),
        (["Ma05", "Ma1", "Ma2"], "several ways"),
        (["speed0_2", "speed0_25", "speed0_5"], "several ways"),
        (["speed1"], ""),
    ],
)
def test_paraview_names_that_leave_a_doubt(names, reason):
    for name, y in zip(names, Y, strict=False):
        paraview(f"{name}.csv", fields(y))
    assert reason in doubt()


def test_paraview_spreadsheet_view_with_a_tensor_and_a_probe():
    y, valid = RNG.random((2, 9, 8)), np.arange(9) > 1
    for a, own in zip((5, 9), y, strict=True):
        columns = {"Block Name": "fluid", "Point ID": range(9), **fields(own, "_")}
        columns |= {
            "U_Magnitude": own[:, 0],
            "Points_Magnitude": own[:, 1],
            "arc_length": own[:, 2],
        }
        columns |= {f"S_{k}": np.where(valid, own[:, 2 + k], np.nan) for k in range(6)}
        paraview(f"w{a}.csv", columns | {"vtkValidPointMask": 1 * valid}, "_")
    data = proposed()
    assert data.schema.columns("y") == ["U_0", "U_1", *(f"S_{k}" for k in range(6))]
    assert (data.mask.numpy() == valid).all()
    np.testing.assert_array_equal(data.y[:, 2:], y[:, 2:])


def test_paraview_with_a_file_for_each_time():
    for step, y in enumerate(Y):
        paraview(f"wake_{step}.csv", {"TimeStep": step, "Time": 0.1 + step**2, **fields(y)})
    data = proposed()
    assert_holds(data, alpha=[0.1, 1.1, 4.1, 9.1], x=XY, y=Y)
    assert data.schema.columns("alpha") == ["Time"]


def test_paraview_with_the_times_in_one_file():
    for k, a in enumerate((5, 9)):
        points = {f"Points:{c}": np.tile(XY[:, c], 2) for c in (0, 1)}
        columns = {"Time": np.repeat([0, 0.5], 9), "p": Y[2 * k : 2 * k + 2, :, 0].ravel()}
        pandas.DataFrame(columns | points).to_csv(f"w{a}.csv", index=False)
    x = np.hstack([grid([0, 0.5], XY[:, 0]), np.tile(XY[:, 1:], (2, 1))])
    assert_holds(proposed(), alpha=[5, 9], x=x, y=Y[..., 0])


@pytest.mark.parametrize("name", ["Time", "Re"])
def test_a_paraview_column_that_may_be_a_parameter(name):
    for a, number, y in zip((0.2, 0.3, 0.7), (281, 305, 290), Y, strict=False):
        paraview(f"speed{a}.csv", {name: number, **fields(y)})
    assert "be a parameter" in doubt()


@pytest.mark.parametrize("pattern", ["*.csv", "*.txt"])
def test_a_model_reads_new_exports(mno_shell, any_model_will_do, pattern):
    def write(stem, y):
        paraview(f"{stem}.csv", fields(y))
        save_comsol(
            f"{stem}.txt", NODES, {f"U:{k} @ t={t}": t * y[:, k] for t in (1, 2) for k in (0, 1)}
        )

    for a in range(10, 70, 5):
        write(f"w{a}", a * Y[0])
    proposed(pattern)
    mno_shell.train("data-mno.npz", steps=2)
    write("w33", 33 * Y[0])
    table = mno_shell.table(pattern.replace("*", "w33"))
    assert set(table["w"]) == {33} and len(table) == 9 * (1 + (pattern == "*.txt"))
    assert np.isfinite(mno_shell.error(pattern.replace("*", "w33")))


@pytest.mark.parametrize("widths", [(3, 2), (2, 3)])
def test_a_table_of_inputs_and_one_of_outputs(widths):
    inputs, outputs = (RNG.random((20, width)) for width in widths)
    np.savetxt("b777_engine_inputs.dat", inputs)
    np.savetxt("b777_engine_outputs.dat", outputs)
    assert inspect(["b777_engine_outputs.dat", "b777_engine_inputs.dat"]).commands
    assert_holds(proposed(), alpha=inputs, x=0, y=outputs)


def test_two_tables_whose_names_say_nothing():
    for name in ("first", "second"):
        np.savetxt(f"{name}.dat", RNG.random((20, 3)))
    assert not inspected().commands
