"""Meshes in each format, their shapes, and inputs at each run's own sensors."""

import json
from pathlib import Path

import meshio
import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext as mno
from mesh_cases import beam, bricks, in_space, plate, rectangle, relative, write_study
from mno_ext.data.conversion import inspect
from mno_ext.data.geometry.regridding import domain_of
from mno_ext.data.geometry.resampling import resampled

POINTS, CELLS = bricks((2, 1), (5, 4))
CENTRES = POINTS[CELLS[0][1]].mean(1)


def square(k, time=0):
    """It lies in the plane y = 3, and has a block of lines that marks an edge."""
    x = POINTS[:, 0]
    on_points = {"T": k * x + time, "U": np.outer(x, [1, 2, k]), "S": np.outer(x, k + np.r_[:9])}
    on_cells = {"p": [np.full(1, -1.0), k * CENTRES[:, 1]]}
    cells = [("line", np.array([[0, 1]])), *CELLS]
    return meshio.Mesh(np.insert(POINTS, 1, 3, 1), cells, on_points | {"load": k + x}, on_cells)


def converted(shell, words, out="data.npz"):
    shell(f"convert {words} --out {out} --overwrite")
    return mno.load_data(out)


@pytest.mark.parametrize("suffix", [".vtu", ".vtk", ".xdmf"])
def test_scalars_vectors_tensors_and_cells(mno_shell, suffix):
    for k in (1, 2):
        mesh = square(k)
        mesh.point_data["S"] = mesh.point_data["S"].reshape(-1, *[(3, 3), (9,)][suffix != ".xdmf"])
        meshio.write(f"k{k}{suffix}", mesh)
    files = f"k1{suffix} k2{suffix} --alpha filename@k"
    data = converted(mno_shell, f"{files} --y T U S")
    assert data.schema.columns("x") == ["x", "z"] and np.array_equal(data.x, POINTS)
    assert data.schema.columns("y")[:5] == ["T", "U[0]", "U[1]", "U[2]", "S[0]"]
    assert np.allclose(data.y[1], np.outer(POINTS[:, 0], [2, 1, 2, 2, *range(2, 11)]))
    data = converted(mno_shell, f"{files} --u load --y p")
    assert np.allclose(data.x, CENTRES) and np.allclose(data.y[1], 2 * CENTRES[:, 1])
    assert np.array_equal(data.schema.u[0].sensors["z"], POINTS[:, 1])
    inner = (POINTS[:, 1] > 0) & (POINTS[:, 1] < 1)
    data = converted(mno_shell, f"{files} --y T p")
    assert np.allclose(data.y[1, inner, 1], 2 * POINTS[inner, 1])


def write_series(name, k, kind, times=(0.0, 0.5, 2.0)):
    if kind == "xdmf":
        with meshio.xdmf.TimeSeriesWriter(f"{name}.xdmf") as writer:
            writer.write_points_cells(square(k).points, CELLS)
            for time in times:
                writer.write_data(time, square(k, time).point_data)
        return f"{name}.xdmf"
    steps = {f"{name}_{number}.vtu": time for number, time in enumerate(times)}
    for file, time in steps.items():
        meshio.write(file, square(k, time))
    sets = "".join(f'<DataSet timestep="{t}" file="{f}"/>' for f, t in reversed(steps.items()))
    listing = json.dumps({"files": [{"name": f, "time": t} for f, t in steps.items()]})
    pvd = f'<VTKFile type="Collection"><Collection>{sets}</Collection></VTKFile>'
    Path(f"{name}.{kind}").write_text(pvd if kind == "pvd" else listing)
    return f"{name}.{kind}"


@pytest.mark.parametrize("kind", ["xdmf", "pvd", "vtu.series"])
def test_time_series(mno_shell, kind):
    Path("cases.csv").write_text("name,k\nb,2\na,1\n")
    files = " ".join(write_series(name, k, kind) for k, name in enumerate("ab", 1))
    data = converted(mno_shell, f"{files} cases.csv --key name --alpha k --u load --y T")
    assert data.schema.columns("x") == ["t", "x", "z"] and data.u.shape == (2, len(POINTS))
    assert np.allclose(data.y, data.alpha * data.x[:, 1] + data.x[:, 0])
    data = converted(mno_shell, f"{files} --u 'T[0,point]' --y T")
    assert np.allclose(data.u[1], 2 * POINTS[:, 0])


def test_a_file_for_each_step_needs_its_time(mno_shell):
    Path("cases.csv").write_text("name,k\nb,2\na,1\n")
    for k, name in enumerate("ab", 1):
        for step in range(2):
            meshio.write(f"{name}_step{step}.vtu", square(k, step))
    words = f"{' '.join(map(str, Path().glob('*.vtu')))} cases.csv --key name --alpha k --y T"
    assert "both the run 'a'" in mno_shell(f"convert {words} --out data.npz", status=1)
    data = converted(mno_shell, f"{words} --x filename@step")
    assert np.allclose(data.y, data.alpha * data.x[..., 1] + data.x[..., 0])


def test_what_is_refused(mno_shell):
    def refusal(files):
        return mno_shell(f"convert {files} --alpha filename@k --y T --out data.npz", status=1)

    meshio.write("k1.vtu", square(1))
    bent = square(2)
    bent.points[0, 1] = 2
    meshio.write("k2.vtu", bent)
    assert "k2.vtu extends along y" in refusal("k1.vtu k2.vtu")
    text = Path("k1.vtu").read_text()
    Path("k3.vtu").write_text(text[: len(text) // 2])
    assert "k3.vtu: is not a mesh file, or is damaged" in refusal("k1.vtu k3.vtu")
    piece = text[text.index("<Piece") : text.index("</UnstructuredGrid")]
    Path("k4.vtu").write_text(text.replace(piece, 2 * piece))
    assert "several pieces" in refusal("k1.vtu k4.vtu")
    write_series("k5", 5, "pvd")
    meshio.write("k5_1.vtu", bent)
    assert "changes in time" in refusal("k5.pvd")
    assert "give --alpha or --u" in mno_shell("convert k1.vtu --y T --out data.npz", status=1)


def test_a_legacy_grid_of_the_newest_version(mno_shell):
    for k in (1, 2):
        Path(f"k{k}.vtk").write_text(
            "# vtk DataFile Version 5.1\ngrid\nASCII\nDATASET STRUCTURED_POINTS\nDIMENSIONS 3 2 1\n"
            "SPACING 1 2 1\nORIGIN 0 0 0\nPOINT_DATA 6\nSCALARS wall%20T float\n"
            f"LOOKUP_TABLE default\n0 1 2 3 4 {k}\n"
        )
    data = converted(mno_shell, "k1.vtk k2.vtk --alpha filename@k --y 'wall T'")
    assert data.x[-1].tolist() == [2, 2] and data.y[:, -1].tolist() == [1, 2]


def test_real_legacy_files(mno_shell, public_data, any_model_will_do):
    first, second = sorted((public_data / "ezyrb").glob("*.vtk"))
    data = converted(mno_shell, f"{first} {second} --alpha filename@matlab --y Pressure Velocity")
    mesh = meshio.read(second)
    assert np.array_equal(data.x[1], mesh.points[:, :2])
    assert np.array_equal(data.y[1, :, 1:], mesh.point_data["Velocity"])
    mno_shell.train("data.npz", steps=2, more="--model separable")
    mno_shell(f"predict run {second} --out predicted.vtk")
    found = meshio.read("predicted.vtk")
    assert np.array_equal(found.point_data["Velocity_true"], mesh.point_data["Velocity"])
    assert np.array_equal(
        found.cell_data["Weights"][0].ravel(), mesh.cell_data["Weights"][0].ravel()
    )


def test_the_proposal_names_the_roles_or_says_that_it_cannot(mno_shell):
    files = write_study("runs", beam, 4).split()
    assert "--alpha span k --u load --y sag --key name" in inspect(files).commands[0]
    for file in files[:-1]:
        mesh = meshio.read(file)
        mesh.point_data["w0"] = mesh.point_data.pop("load")
        meshio.write(file, mesh)
    found = inspect(files)
    assert not found.commands and "--key name --alpha span k --u '<given>'" in found.template


def channel(rng):
    """A bump on one wall, whose place no polynomial gives."""
    height, middle = rng.uniform([0.05, 0.7], [0.4, 1.3])
    points, cells = rectangle(2, 1, rng.uniform(0.08, 0.11), rng)
    points[:, 1] += (1 - points[:, 1]) * height * np.exp(-10 * (points[:, 0] - middle) ** 2)
    return {"height": height, "middle": middle}, meshio.Mesh(
        in_space(points), cells, {"T": points[:, 0]}
    )


@pytest.mark.parametrize(
    ("make", "inputs", "modes"),
    [
        (plate, "--alpha cx radius k --y T", 0),
        (plate, "--alpha cx k --y T", 1),
        (plate, "--y T", 2),
        (channel, "--alpha height middle --y T", 0),
        (lambda rng: beam(rng, [0.1]), "--alpha k --y sag", 1),
    ],
)
def test_what_the_parameters_leave_of_a_shape_is_an_input(mno_shell, make, inputs, modes):
    data = converted(mno_shell, f"{write_study('runs', make, 40)} --key name {inputs}")
    assert sum(name.startswith("shape") for name in data.schema.columns("alpha")) == modes
    domain, extents = domain_of(data.schema), []
    for sample in range(0, 40, 8):
        alpha, mesh = data.alpha[sample].numpy(), data.runs.mesh(sample)
        mapped = domain.to_reference(alpha, mesh.points[:, domain.axes])
        extents.append([*mapped.min(0), *mapped.max(0)])
        assert not domain.misfit(alpha, mesh)
        if make is plate:  # it is coldest on the rim of the hole
            y = data.y[sample, : len(mapped)].numpy()
            rim = mapped[np.isclose(y, y.min())]
            extents[-1] += rim.mean(0)[0], np.linalg.norm(rim - rim.mean(0), axis=1).mean()
    assert np.ptp(extents, axis=0).max() < 0.03


def test_a_hole_that_only_some_runs_have_is_an_input(mno_shell):
    holes = iter([1, 2] * 12)
    files = write_study("runs", lambda rng: plate(rng, next(holes)), 24)
    data = converted(mno_shell, f"{files} --key name --alpha cx radius --y T")
    assert abs(np.corrcoef(data.alpha[:, 2], [1, 2] * 12)[0, 1]) > 0.7


def test_new_meshes_of_one_shape_need_no_map(mno_shell):
    def remeshed(rng):
        points, cells = rectangle(2, 1, rng.uniform(0.1, 0.2), rng, [(1, 0.5, 0.2)])
        slope = rng.normal()
        return {}, meshio.Mesh(in_space(points), cells, dict.fromkeys("fT", slope * points[:, 0]))

    data = converted(mno_shell, f"{write_study('runs', remeshed, 8)[:-15]} --u f --y T")
    slopes = data.y[:, 1] / data.x[:, 1, 0]
    assert data.schema.domain is None
    assert relative(data.u.numpy(), np.outer(slopes, data.schema.u[0].sensors["x"])) < 0.01


def sines(count, seed, spans):
    """Runs with 30 to 40 sensors at random places, and the amplitudes of their two waves."""
    rng = np.random.default_rng(seed)
    amplitudes, runs = rng.normal(size=(count, 2)), []
    for number, (one, two) in enumerate(amplitudes):
        s = np.sort(np.r_[0, 1, rng.random(rng.integers(28, 38))])
        f = one * np.sin(np.pi * s) + two * np.sin(2 * np.pi * s)
        runs.append(pandas.DataFrame({"run": number, "x": s * rng.uniform(*spans), "f": f, "T": f}))
    return amplitudes, runs


@pytest.mark.parametrize("spans", [(1, 1), (1, 3)])
@pytest.mark.parametrize("layout", ["tall", "files", "padded"])
def test_sensors_of_each_runs_own(mno_shell, layout, spans):
    def dataset(name, seed):
        amplitudes, runs = sines(12, seed, spans)
        pandas.concat(runs).to_csv(words := f"{name}.csv", index=False)
        words += " --group run --u f --x x --y T"
        if layout == "files":
            for number, run in enumerate(runs):
                run.to_csv(f"{name}{number}.csv", index=False)
            words = (
                " ".join(f"{name}{k}.csv" for k in range(12)) + " --u 'f[n]' --x 'x[n]' --y 'T[n]'"
            )
        elif layout == "padded":
            np.savez(name, **{k: [run.reindex(range(40))[k] for run in runs] for k in "xfT"})
            words = (
                f"{name}.npz --u 'f[sample,n]' --x 'x[sample,n]' --y 'T[sample,n]' --mask-missing"
            )
        return amplitudes, converted(mno_shell, words, f"{name}-mno.npz")

    (first, data), (second, other) = dataset("a", 0), dataset("b", 1)
    s = data.schema.u[0].sensors["x"]
    waves = np.sin(np.pi * np.c_[1:3] * s / s.max())
    assert relative(data.u.numpy(), first @ waves) < 3e-3 > data.schema.u[0].transfer["loss"]
    assert relative(other.aligned_to(data.schema).u.numpy(), second @ waves) < 3e-3


def test_sensors_that_leave_half_of_the_domain_are_refused(mno_shell, any_model_will_do):
    runs = sines(12, 0, (1, 1))[1]
    pandas.concat(runs).to_csv("a.csv", index=False)
    converted(mno_shell, "a.csv --group run --u f --x x --y T")
    mno_shell.train("data.npz", steps=2, more="--model separable")
    runs[0][runs[0]["x"] < 0.4].to_csv("b.csv", index=False)
    assert "far wider gaps" in mno_shell("predict run b.csv --out y.csv", status=1)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 60), st.integers(0, 99))
def test_resampling_is_exact_at_its_points_and_keeps_a_sign(axes, count, seed):
    rng = np.random.default_rng(seed)
    points, values = rng.random((count, axes)), rng.random((2, count)) ** 4
    assert np.allclose(
        resampled(np.vstack([points] * 2), np.hstack([values] * 2), points)[0], values
    )
    found, gaps = resampled(points, values, rng.uniform(-1, 2, (50, axes)))
    assert np.isfinite(found).all() and gaps.min() > 0 and (axes == 1 or found.min() >= 0)
