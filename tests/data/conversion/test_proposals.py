"""Files as solvers write them: the command that `inspect` proposes must give the right samples."""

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
from mno_ext.data.conversion import inspect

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


def matlab_with_no_coordinates_or_known_names():
    scipy.io.savemat("a.mat", {"before": U.T, "after": END.T})
    return {"u": U, "x": np.arange(20) / 20, "y": END}


def matlab_struct_array():
    runs = np.zeros(S, [("nu", object), ("f", object), ("x", object), ("u", object)])
    runs[:] = [(NU[s], U[s], X, END[s]) for s in range(S)]
    scipy.io.savemat("a.mat", {"runs": runs})
    return STEADY


def meshgrids_and_hostile_names():
    t, x = np.meshgrid(T, X, indexing="ij")
    np.savez("it's $HOME; a.npz", **{"T": t, "X": x, "nu [m2 s-1]": NU, "$(heat) flux": Y})
    return UNSTEADY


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


def several_fields_over_time():
    save_h5("cfd.h5", {"density": Y, "pressure": 2 * Y, "x-coordinate": X, "t-coordinate": T})
    return {"u": np.hstack([U, 2 * U]), "x": TX, "y": np.stack([Y, 2 * Y], -1)}


def a_group_for_each_run():
    arrays = {}
    for s in range(S):
        run = {"/data": np.stack([Y[s], -Y[s]], -1), "/grid/t": T, "/grid/x": X, "@nu": NU[s]}
        arrays |= {f"run{s}{name}": values for name, values in (run | {"@seed": s}).items()}
    save_h5("runs.h5", arrays)
    return UNSTEADY | {"u": np.hstack([U, -U]), "y": np.stack([Y, -Y], -1)}


def a_file_for_each_run():
    for s in range(S):
        np.savez(f"run_{s}.npz", x=X, t=T, u=Y[s], viscosity=NU[s])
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


def lists_of_meshes_of_unequal_size():
    points = [torch.tensor(TX[: 30 + s]) for s in range(S)]
    fields = [torch.tensor(Y[s].ravel()[: 30 + s]) for s in range(S)]
    torch.save({"pos": points, "pressure": fields, "mach": torch.tensor(NU)}, "a.pt")
    mask = np.arange(41) < 30 + np.arange(S)[:, None]
    x = np.where(mask[..., None], TX[:41], np.nan)
    return {
        "alpha": NU,
        "x": x,
        "y": np.where(mask, Y.reshape(S, -1)[:, :41], np.nan),
        "mask": mask,
    }


def deepxde_aligned_with_a_test_set():
    arrays = {"X_train0": U[:, ::2], "X_train1": X[:, None], "y_train": END}
    np.savez("a.npz", **arrays, X_test0=U[:3, ::2], X_test1=X[:, None], y_test=END[:3])
    return {"u": U[:, ::2], "x": X, "y": END}


def tasks_by_inputs():
    y = NU[:5, None, None] * U
    np.savez("a.npz", nu=NU[:5], ic=U, x=X, sol=y)
    return {"alpha": NU[:5].repeat(S), "u": np.tile(U, (5, 1)), "x": X, "y": y}


def a_grid_of_two_parameters():
    y = NU[:5, None, None] * X + NU[6:, None]
    np.savez("a.npz", Re=NU[:5], Pr=NU[6:], x=X, temperature=y)
    return {"alpha": np.stack([NU[:5].repeat(6), np.tile(NU[6:], 5)], 1), "x": X, "y": y}


def netcdf_ensemble_with_land():
    land = np.broadcast_to(X > 0.7, Y.shape)
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, values in {"time": T, "member": np.arange(S), "lon": X}.items():
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,))[:] = values
        file.createVariable("drag", "f8", ("member",))[:] = NU
        field = file.createVariable("ssh", "f8", ("time", "member", "lon"), fill_value=-999)
        field[:] = np.ma.array(Y, mask=land).swapaxes(0, 1)
    return UNSTEADY | {"u": U * (X <= 0.7), "y": np.where(land, np.nan, Y), "mask": ~land}


def wide_table():
    header = ",".join(["id", "nu", *(f"f_{k}" for k in range(20)), *(f"p_{x}" for x in X)])
    save_csv("a.csv", {"id": np.arange(S), "nu": NU, "f": U, "p": END}, header)
    return STEADY


def wide_table_with_coordinates_for_names():
    save_csv("a.csv", {"nu": NU, "p": END}, ",".join(["nu", *map(str, X)]))
    return {"alpha": NU, "x": X, "y": END}


def tall_table_with_a_forcing():
    run, x = np.arange(S).repeat(20), np.tile(X, S)
    save_csv("a.csv", {"run": run, "nu": NU[run], "x": x, "f": U.ravel(), "p": END.ravel()})
    return STEADY


def tall_table_over_time_with_no_run_number():
    t, x = np.tile(TX, (S, 1)).T
    save_csv("a.csv", {"D": NU.repeat(len(TX)), "t": t, "x": x, "y": Y.ravel()})
    return UNSTEADY


def a_table_for_each_run():
    for s in range(S):
        save_csv(f"wing_Re{100 * s + 50}.csv", {"x": TX[:, 0], "y": TX[:, 1], "p": Y[s].ravel()})
    return {"alpha": 100 * np.arange(S) + 50, "x": TX, "y": Y}


def a_sample_in_each_column():
    names = [f"{name}_{s}" for name in "fp" for s in range(S)]
    save_csv("a.csv", {"x": X, "f": U.T, "p": END.T}, ",".join(["x", *names]))
    return {"u": U, "x": X, "y": END}


def nothing_but_trajectories():
    np.save("traj", Y)
    x = np.stack(np.meshgrid(np.arange(7) / 7, np.arange(20) / 20, indexing="ij"), -1)
    return {"u": U, "x": x, "y": Y}


def the_names_of_the_deeponet_paper():
    np.savez("a.npz", u=U, y=X[:, None], s=END)
    return {"u": U, "x": X, "y": END}


def a_vector_and_a_scalar_on_a_mesh():
    p = Y.reshape(S, -1)
    velocity, cells = np.stack([p, -p], -1), RNG.integers(0, 140, (200, 3))
    np.savez("a.npz", coords=TX, cells=cells, Re=NU, velocity=velocity, T=2 * p)
    return {"alpha": NU, "x": TX, "y": np.stack([p, -p, 2 * p], -1)}


def matrices_as_text():
    for name, values in {"inputs": U, "outputs": END, "x": X, "nu": NU}.items():
        np.savetxt(f"{name}.txt", values)
    return STEADY


@pytest.mark.parametrize(
    "write",
    [
        matlab_with_samples_last,
        matlab_with_no_coordinates_or_known_names,
        matlab_struct_array,
        meshgrids_and_hostile_names,
        pdebench_family,
        pdebench_with_parameters_in_the_names_only,
        several_fields_over_time,
        a_group_for_each_run,
        a_file_for_each_run,
        one_npy_for_each_array,
        numbered_npy_files_and_a_list_of_parameters,
        a_folder_for_each_run,
        lists_of_meshes_of_unequal_size,
        deepxde_aligned_with_a_test_set,
        tasks_by_inputs,
        a_grid_of_two_parameters,
        netcdf_ensemble_with_land,
        wide_table,
        wide_table_with_coordinates_for_names,
        tall_table_with_a_forcing,
        tall_table_over_time_with_no_run_number,
        a_table_for_each_run,
        a_sample_in_each_column,
        nothing_but_trajectories,
        the_names_of_the_deeponet_paper,
        a_vector_and_a_scalar_on_a_mesh,
        matrices_as_text,
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_proposed_command_gives_the_right_samples(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = write()
    (command,) = inspect(sorted(path for path in Path().rglob("*") if path.is_file())).commands
    print(command)
    arguments = PARSER.parse_args(shlex.split(command)[1:])
    arguments.run(arguments)
    found = load_data(arguments.out).arrays()
    assert set(found) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].flatten(), values.ravel(), rtol=1e-12, err_msg=name)
    assert len(found["y"]) == len(expected.get("alpha", U))


def test_a_standard_file_goes_straight_to_training(tmp_path):
    np.savez(tmp_path / "a b.npz", **STEADY)
    (command,) = inspect([tmp_path / "a b.npz"]).commands
    assert shlex.split(command)[:3] == ["mno", "train", str(tmp_path / "a b.npz")]


def test_both_readings_are_shown_where_the_values_do_not_decide(tmp_path):
    np.savez(
        tmp_path / "a.npz", inputs=RNG.normal(size=(30, 30)), outputs=RNG.normal(size=(30, 30))
    )
    first, second = inspect([tmp_path / "a.npz"]).commands
    assert "outputs[sample,point]" in first + second and "outputs[point,sample]" in first + second


def test_a_single_solution_gets_no_command(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": X, "t": T, "usol": Y[0]})
    assert not inspect([tmp_path / "a.mat"]).commands
