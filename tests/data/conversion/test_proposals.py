"""For files as solvers write them, `inspect` proposes the right command, or none."""

import argparse
import shlex
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import torch

from mno_ext.cli.conversion import add_commands
from mno_ext.data import load_data
from mno_ext.data.conversion import ReadOptions, inspect

PARSER = argparse.ArgumentParser()
add_commands(PARSER.add_subparsers())
S, T, X = 12, np.linspace(0, 1, 7), np.linspace(-1, 1, 20)
RNG = np.random.default_rng(0)
NU = RNG.uniform(0.5, 1, S)
U = RNG.normal(size=(S, 1)) * np.sin(X) + RNG.normal(size=(S, 1)) * np.cos(X)  # (S, X)
Y = U[:, None] * np.exp(-NU[:, None, None] * T[:, None])  # (S, T, X)
END = Y[:, -1]
TX = np.stack(np.meshgrid(T, X, indexing="ij"), -1).reshape(-1, 2)
STEADY = {"alpha": NU, "u": U, "x": X, "y": END}
UNSTEADY = {"alpha": NU, "u": U, "x": TX, "y": Y}


def save_h5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            place, at, attribute = name.partition("@")
            if at:
                file[place or "/"].attrs[attribute] = values
            else:
                file[name] = values


def save_csv(path, columns, header=None):
    table = np.column_stack(list(columns.values()))
    np.savetxt(path, table, delimiter=",", header=header or ",".join(columns), comments="")


def matlab_with_samples_last():
    scipy.io.savemat("a.mat", {"x": X, "t": T, "nu": NU, "u0": U.T, "usol": Y.transpose(1, 2, 0)})
    return UNSTEADY


def matlab_struct_array():
    runs = np.zeros(S, [("nu", object), ("f", object), ("x", object), ("u", object)])
    runs[:] = [(NU[s], U[s], X, END[s]) for s in range(S)]
    scipy.io.savemat("a.mat", {"runs": runs})
    return STEADY


def hostile_names():
    np.savez("it's $HOME; a.npz", **{"x": X, "nu [$(m2) s-1]": NU, "f": U, "sol (K)": END})
    return STEADY


def pdebench_family():
    for task, nu in enumerate([0.001, 0.01, 0.1]):
        coordinates = {"x-coordinate": X, "t-coordinate": np.append(T, 9)}
        tensor = Y[4 * task : 4 * task + 4]
        save_h5(f"1D_Burgers_Sols_Nu{nu}.hdf5", {"tensor": tensor, "@Nu": nu, **coordinates})
    return UNSTEADY | {"alpha": np.repeat([0.001, 0.01, 0.1], 4)}


def pdebench_with_parameters_in_the_names_only():
    for task, rho in enumerate([1.0, 10.0]):
        arrays = {"tensor": Y[6 * task : 6 * task + 6], "x-coordinate": X, "t-coordinate": T}
        save_h5(f"ReacDiff_Nu0.5_Rho{rho}.hdf5", arrays)
    return UNSTEADY | {"alpha": np.repeat([1, 10], 6)}


def a_group_for_each_run():
    arrays = {}
    for s in range(S):
        run = {"/data": np.stack([Y[s], -Y[s]], -1), "/grid/t": T, "/grid/x": X, "@nu": NU[s]}
        arrays |= {f"run{s}{name}": values for name, values in (run | {"@seed": s}).items()}
    save_h5("runs.h5", arrays)
    return UNSTEADY | {"u": np.hstack([U, -U]), "y": np.stack([Y, -Y], -1)}


def a_group_of_named_arrays_for_each_run():
    runs = [{"/x": X, "/f": U[s], "/u": END[s], "@nu": NU[s]} for s in range(S)]
    save_h5("a.h5", {f"traj_{s}{k}": v for s in range(S) for k, v in runs[s].items()})
    return STEADY


def a_file_for_each_run():
    for s in range(S):
        np.savez(f"run_{s}.npz", x=X, t=T, u0=U[s], u=Y[s], viscosity=NU[s])
    return UNSTEADY


def one_npy_for_each_array():
    for name, values in {"params": NU, "forcing": U, "grid": X, "solution": END}.items():
        np.save(name, values)
    return STEADY


def numbered_npy_files_and_a_list_of_parameters():
    np.save("params", NU[:, None])
    for s in range(S):
        np.save(f"sol_{s}", END[s])
        np.save(f"rhs_{s}", U[s])
    return STEADY | {"x": np.arange(20) / 20}


def a_folder_for_each_run():
    for s in range(S):
        Path(f"case{s}").mkdir()
        for name, values in {"mu": NU[s], "f": U[s], "x": X, "u": END[s]}.items():
            np.save(f"case{s}/{name}", values)
    return STEADY


def a_parameter_in_the_files_names():
    for s in range(S):
        np.savez(f"run{s}_Re{100 * s + 50}.npz", x=X, u=END[s])
    return {"alpha": 100 * np.arange(S) + 50, "x": X, "y": END}


def no_coordinates():
    np.savez("a.npz", nu=NU, sol=END.T)
    return {"alpha": NU, "x": np.arange(20) / 20, "y": END}


def neuraloperator_over_time():
    y = np.tile(Y, (1, 2, 1))
    torch.save({"x": torch.tensor(U[:, None]), "y": torch.tensor(y)}, "a.pt")
    x = np.stack(np.meshgrid(np.arange(14) / 14, np.arange(20) / 20, indexing="ij"), -1)
    return {"u": U, "x": x, "y": y}


def deepxde_unaligned():
    np.savez(
        "a.npz", X_train0=U.repeat(20, 0), X_train1=np.tile(X, S)[:, None], y_train=END.ravel()
    )
    return {"u": U, "x": X, "y": END}


def deepxde_aligned_with_a_test_set():
    arrays = {"X_train0": U[:, ::2], "X_train1": X[:, None], "y_train": END}
    np.savez("a.npz", **arrays, X_test0=U[:3, ::2], X_test1=X[:, None], y_test=END[:3])
    return {"u": U[:, ::2], "x": X, "y": END}


def equal_sizes_with_declared_axes():
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, values in {"x": X[:S], "member": np.arange(S)}.items():
            file.createDimension(name, S)
            file.createVariable(name, "f8", (name,))[:] = values
        file.createVariable("nu", "f8", ("member",))[:] = NU
        file.createVariable("solution", "f8", ("x", "member"))[:] = END[:, :S].T
    return {"alpha": NU, "x": X[:S], "y": END[:, :S]}


def wide_table():
    header = ",".join(["id", "nu", *(f"f_{k}" for k in range(20)), *(f"y_{x}" for x in X)])
    save_csv("a.csv", {"id": np.arange(S), "nu": NU, "f": U, "p": END}, header)
    return STEADY


def tall_table_with_a_forcing():
    run, x = np.arange(S).repeat(20), np.tile(X, S)
    save_csv("a.csv", {"run": run, "nu": NU[run], "x": x, "f": U.ravel(), "value": END.ravel()})
    return STEADY


def tall_table_over_time_with_no_run_number():
    t, x = np.tile(TX, (S, 1)).T
    save_csv("a.csv", {"nu": NU.repeat(len(TX)), "t": t, "x": x, "y": Y.ravel()})
    return {"alpha": NU, "x": TX, "y": Y}


def a_table_for_each_run():
    for s in range(S):
        save_csv(
            f"wing_Re{100 * s + 50}.csv", {"x": TX[:, 0], "y": TX[:, 1], "value": Y[s].ravel()}
        )
    return {"alpha": 100 * np.arange(S) + 50, "x": TX, "y": Y}


def matrices_as_text():
    for name, values in {"f": U, "outputs": END, "x": X, "nu": NU}.items():
        np.savetxt(f"{name}.txt", values)
    return STEADY


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inspected():
    return inspect(sorted(path for path in Path().rglob("*") if path.is_file()))


def run(command):
    arguments = PARSER.parse_args(shlex.split(command)[1:])
    arguments.run(arguments)
    return arguments.out


@pytest.mark.parametrize(
    "write",
    [
        matlab_with_samples_last,
        matlab_struct_array,
        hostile_names,
        pdebench_family,
        pdebench_with_parameters_in_the_names_only,
        a_group_for_each_run,
        a_group_of_named_arrays_for_each_run,
        a_file_for_each_run,
        one_npy_for_each_array,
        numbered_npy_files_and_a_list_of_parameters,
        a_folder_for_each_run,
        a_parameter_in_the_files_names,
        no_coordinates,
        neuraloperator_over_time,
        deepxde_unaligned,
        deepxde_aligned_with_a_test_set,
        equal_sizes_with_declared_axes,
        wide_table,
        tall_table_with_a_forcing,
        tall_table_over_time_with_no_run_number,
        a_table_for_each_run,
        matrices_as_text,
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_proposed_command_gives_the_right_samples(write):
    expected = write()
    (command,) = inspected().commands
    print(command)
    found = load_data(run(command)).arrays()
    assert set(found) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].flatten(), values.ravel(), rtol=1e-12, err_msg=name)
    assert len(found["y"]) == len(expected.get("alpha", U))


def test_a_standard_file_goes_straight_to_training(tmp_path):
    np.savez(tmp_path / "a b.npz", **STEADY)
    (command,) = inspect([tmp_path / "a b.npz"]).commands
    assert shlex.split(command)[:3] == ["mno", "train", str(tmp_path / "a b.npz")]


def ones(**shapes):
    return {name: np.ones(shape) for name, shape in shapes.items()}


def assert_no_proposal():
    found = inspected()
    assert not found.commands and not found.layout
    with pytest.raises(ValueError, match="no array is named '<"):
        run(found.template)
    return found


DOUBTFUL = {
    "unknown names": ones(before=(12, 20), after=(12, 20)),
    "one solution": ones(x=20, t=7, usol=(7, 20)),
    "one solution on a square mesh": ones(x=(9, 9), y=(9, 9), u=(9, 9)),
    "an array would be left out": ones(nu=12, x=20, sol=(12, 20), pressure=(12, 20)),
    "a parameter would be left out": ones(alpha=12, drag=12, x=20, y=(12, 20)),
    "as many samples as points": ones(nu=20, x=20, sol=(20, 20)),
    "as many times as points": ones(nu=12, t=20, x=20, u0=(12, 20), sol=(12, 20, 20)),
    "the start may be an input": ones(nu=12, t=7, x=20, usol=(12, 7, 20)),
    "u may be an input or a field": ones(nu=12, x=20, u=(12, 20), sol=(12, 20)),
    "channels or points": ones(nu=12, sol=(12, 3)),
    "an axis that nothing explains": ones(nu=12, x=20, sol=(12, 20, 30)),
    "a field with a parameter's name": ones(nu=(12, 20), x=20, sol=(12, 20)),
    "T is not t": ones(nu=12, T=7, sol=(12, 7)),
    "no outputs": ones(alpha=12, u=(12, 20), x=20),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_arrays_that_leave_a_doubt(case):
    np.savez("a.npz", **DOUBTFUL[case])
    assert_no_proposal()


@pytest.mark.parametrize("shapes", [[(9, 16), (9, 16, 16)], [(9, 3, 16), (9, 3, 16)]])
def test_neuraloperator_axes_that_leave_a_doubt(shapes):
    torch.save(dict(zip("xy", map(torch.ones, shapes), strict=True)), "a.pt")
    assert_no_proposal()


@pytest.mark.parametrize(
    "header",
    ["nu,x,y,u", "nu,x,p", "nu,x,y,T", "f,x,value", "run,nu,t,x,value", "id,nu,x,y", "x,value"],
)
def test_tables_that_leave_a_doubt(header):
    save_csv("a.csv", {name: RNG.random(S) for name in header.split(",")})
    assert any("NAME[row]" in note for note in assert_no_proposal().notes)


@pytest.mark.parametrize("place", ["file name", "attribute"])
def test_an_unknown_number_that_differs_between_runs(place):
    for s in range(S):
        arrays = {"x": X, "f": U[s], "u": END[s]}
        if place == "attribute":
            save_h5(f"run{s}.h5", arrays | {"@speed": NU[s]})
        else:
            save_h5(f"speed{s}.h5", arrays)
    assert_no_proposal()


@pytest.mark.parametrize("change", [np.zeros_like, RNG.permuted, lambda values: values * np.nan])
def test_values_do_not_change_the_proposal(change):
    arrays = {"x": X, "t": T, "nu": NU, "u0": U, "usol": Y}
    np.savez("a.npz", **arrays)
    (command,) = inspected().commands
    np.savez("a.npz", **{name: change(values) for name, values in arrays.items()})
    assert inspected().commands == [command]


def test_notes_name_what_is_left_out_and_the_missing_grid():
    np.savez("a.npz", nu=NU, sol=END, dt=0.1)
    grid, unused = inspected().notes
    assert "--grid point=START:STOP" in grid and unused == "Not used: 'dt'."


def test_the_template_keeps_the_files_and_the_read_options():
    Path("my table.csv").write_text("a;b\n1,234;2\n")
    words = shlex.split(inspect(["my table.csv"], ReadOptions(decimal=",")).template)
    assert words[2] == "my table.csv" and "--decimal=," in words
