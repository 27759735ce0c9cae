"""From a folder of meshes and a shuffled table to a predicted mesh."""

import json
import os
import shlex
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay

import mno_ext as mno
from mesh_cases import beam, bricks, in_space, plate, relative, settings, write_study
from mno_ext.analysis.report.meshes import mesh_figure
from mno_ext.cli import main
from mno_ext.data.formats.meshes import geometry, open_mesh

ROLES = "--key name --alpha cx radius k --u source --y T"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder of a trained model of plates, and the test runs' files."""
    folder, before = tmp_path_factory.mktemp("plates"), os.getcwd()
    os.chdir(folder)
    try:
        train, test = write_study("train", plate, 40), write_study("test", plate, 4, seed=2)
        assert main(shlex.split(f"convert {train} {ROLES} --out data.npz")) == 0
        options = "--model kernel --steps 1 --coverage 0.8 --quiet --no-report"
        assert main(shlex.split(f"train data.npz --out run {options}")) == 0
    finally:
        os.chdir(before)
    return folder, test


@pytest.fixture
def test_files(study, mno_shell):
    for name in ("run", "test", "data.npz"):
        Path(name).symlink_to(study[0] / name)
    return study[1]


def test_a_predicted_mesh_has_bands_and_errors(mno_shell, test_files):
    mno_shell(f"predict run test/run_01.vtu {settings('test', 1)} --out predicted.vtu")
    given, found = meshio.read("test/run_01.vtu"), meshio.read("predicted.vtu")
    fields, truth = found.point_data, given.point_data["T"]
    assert np.array_equal(found.points, given.points)
    assert np.array_equal(found.cells[0].data, given.cells[0].data)
    assert relative(fields["T"], truth) < 0.02 and not fields["unsupported"].any()
    assert np.array_equal(fields["T_error"], fields["T"] - truth)
    assert (fields["T_low"] < fields["T"]).all() and (fields["T"] < fields["T_high"]).all()
    assert np.array_equal(fields["source"], given.point_data["source"])

    del given.point_data["T"]
    meshio.write("new.vtk", given)
    mno_shell(f"predict run new.vtk {settings('test', 1)} --out new.xdmf")
    again = meshio.read("new.xdmf").point_data
    assert np.allclose(again["T"], fields["T"]) and "T_error" not in again


def test_runs_that_were_converted_apart_give_the_same(mno_shell, test_files):
    mno_shell(f"convert {test_files} {ROLES} --out test.npz")
    assert mno_shell.error("test.npz") == pytest.approx(mno_shell.error(test_files), rel=1e-6)
    assert "4 files" in mno_shell("predict run test.npz --out a/p.vtu")
    mno_shell(f"predict run {test_files} --out b/p.vtu")
    one, other = (meshio.read(f"{folder}/p_run_02.vtu").point_data["T"] for folder in "ab")
    assert np.allclose(one, other)
    assert "exists" in mno_shell("predict run test.npz --out a/p.vtu", status=1)


def test_a_mesh_that_contradicts_its_parameters_is_marked(mno_shell, test_files):
    said = mno_shell(f"predict run test/run_01.vtu {settings('test', 0)} --out predicted.vtu")
    assert "do not agree on the shape" in said
    assert meshio.read("predicted.vtu").point_data["unsupported"].all()


def test_the_model_takes_physical_points(test_files):
    model = mno.load("run/model.safetensors")
    data = mno.read_for(model, test_files.split(), outputs=True)
    alpha, u, x, y, mask = (each[0] for each in data.block(0, 1))
    x, y = x[mask], y[mask]
    assert isinstance(model, mno.Morphed) and relative(model(alpha, u, x).detach(), y) < 0.02
    at, step = torch.tensor([[0.3, 0.3], [1.8, 0.6]]).double(), torch.tensor([1e-5, 0]).double()
    slope = (model(alpha, u, at + step) - model(alpha, u, at - step)) / 2e-5
    assert torch.allclose(model.derivative(alpha, u, at, (1, 0)), slope, rtol=1e-3)
    mno.save(model, "again.safetensors")
    assert torch.equal(mno.load("again.safetensors")(alpha, u, x), model(alpha, u, x))
    assert json.dumps(mno.sensitivity(model, samples=128).to_dict(), allow_nan=False)


def test_a_network_of_beams_adapts_and_exports(mno_shell, any_model_will_do):
    files = write_study("runs", beam, 12)
    mno_shell(f"convert {files} --key name --alpha k --u load --y sag --out data.h5")
    data = mno.load_data("data.h5", in_memory=False)
    seen = []
    options = {"steps": 2, "progress": False, "callback": lambda model, _: seen.append(model)}
    model = mno.fit(data, width=8, ranks=(2, 2, 2), **options)
    assert mno.fit(data, model, **options) is model and {*map(type, seen)} == {mno.Morphed}
    assert mno.export(model, "model.pt2").error < 1e-4


def test_times_cells_and_vectors_go_back_onto_the_models_own_mesh(mno_shell):
    points, cells = bricks((1, 1, 1), (3, 3, 3))
    centres, name = points[cells[0][1]].mean(1), 'flux <"é">'
    for k in range(1, 9):
        with meshio.xdmf.TimeSeriesWriter(f"k{k}.xdmf") as writer:
            writer.write_points_cells(in_space(points), cells)
            for time in (0.0, 1.0):
                writer.write_data(time, cell_data={name: [k * centres + time]})
    files = " ".join(f"k{k}.xdmf" for k in range(1, 9))
    mno_shell(f"convert {files} --alpha filename@k --y {shlex.quote(name)} --out data.npz")
    mno_shell.train("data.npz", steps=1, more="--model kernel")
    assert "write a .pvd" in mno_shell("predict run --set k=2.5 --out p.vtu", status=1)
    for out in ("p.pvd", "p.xdmf"):
        mno_shell(f"predict run --set k=2.5 --out {out}")
        times, steps = open_mesh(Path(out))
        assert times == [0, 1] and name in steps[1].point_data
        assert relative(steps[1].cell_data[name][0], 2.5 * centres + 1) < 0.01
    mno_shell("predict run p_0000.vtu --set k=2.5 t=1 --out last.vtk")
    assert relative(open_mesh(Path("last.vtk"))[1][0].cell_data[name][0], 2.5 * centres + 1) < 0.01

    data = mno.load_data("data.npz")
    figure = mesh_figure(geometry(steps[0]), data.x, {"a": data.y[:2, :, 0]}, data.schema)
    assert next(axes.get_title() for axes in figure.axes if axes.name == "3d") == "Truth, t = 1"


def test_the_report_leaves_the_hole_open(test_files):
    data = mno.load_data("data.npz")
    mesh, x, y = data.runs.mesh(0), data.x[0, data.mask[0]], data.y[0, data.mask[0]]
    drawn = mesh_figure(mesh, x, {"T": (y, y + 1)}, data.schema).axes[0].collections[0]
    assert len(drawn.get_paths()) == len(mesh.cells[0][1])
    assert not any(path.contains_point((data.alpha[0, 0], 0.5)) for path in drawn.get_paths())


def test_rows_of_new_cases_name_their_files_by_a_numeric_key(mno_shell):
    points = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])
    for k in range(8):
        fields = {"T": (1 + k) * (1 + points[:, 0])}
        meshio.Mesh(points, [("triangle", [[0, 1, 2], [1, 3, 2]])], fields).write(f"run{k}.vtu")
    Path("cases.csv").write_text("case,k\n" + "".join(f"{k},{1 + k}\n" for k in range(8)))
    files = " ".join(f"run{k}.vtu" for k in range(8))
    mno_shell(f"convert {files} cases.csv --key case --alpha k --y T --out data.npz")
    mno_shell("train data.npz --out run --model kernel --steps 1 --quiet --no-report")
    Path("new.csv").write_text("case,k\n1,6\n0,3\n")
    mno_shell("predict run new.csv --out p.vtu")
    assert meshio.read("p_1.vtu").point_data["T"][0] == pytest.approx(6, rel=0.05)


def disc(count, hole=0.0, scale=1.0):
    radii = np.linspace(hole, 1, count // 4)[None if hole else 1 :, None]
    points = (scale * radii * np.exp(2j * np.pi * np.arange(count) / count)).ravel()
    points = np.c_[points.real, points.imag, 0 * points.real]
    cells = Delaunay(points[:, :2]).simplices
    cells = cells[np.linalg.norm(points[cells].mean(1), axis=1) > hole]
    return meshio.Mesh(points, [("triangle", cells)])


def test_a_model_of_one_mesh_notices_another_shape(mno_shell):
    for k in range(1, 9):
        mesh = disc(16)
        mesh.point_data["T"] = k * (2 + mesh.points[:, 0])
        mesh.write(f"k{k}.vtu")
    files = " ".join(f"k{k}.vtu" for k in range(1, 9))
    mno_shell(f"convert {files} --alpha filename@k --y T --out data.npz")
    mno_shell("train data.npz --out run --model kernel --steps 1 --quiet --no-report")
    meshes = {
        "fine": disc(64),
        "coarse": disc(12),
        "holed": disc(32, 0.3),
        "small": disc(32, 0, 0.7),
    }
    for name, mesh in meshes.items():
        mesh.write(f"{name}.vtu")
        said = mno_shell(f"predict run {name}.vtu --set k=4 --out p_{name}.vtu")
        assert ("another shape" in said) == (name in ("holed", "small"))


def test_a_uniform_first_step_in_a_file_of_its_own_is_no_failed_run(mno_shell):
    mesh, names = disc(12), []
    for k in range(1, 9):
        for step in range(4):
            mesh.point_data["T"] = 300 + k * step * (2 + mesh.points[:, 0])
            mesh.write(name := f"k{k}_step{step}.vtu")
            names.append(name)
    mno_shell(f"convert {' '.join(names)} --alpha filename@k --x filename@step --y T --out d.npz")
    mno.fit(mno.load_data("d.npz"), "separable", steps=1)
