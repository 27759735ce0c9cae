"""What the map onto a reference shape gains and the transfer of an input loses, on a cooled plate;
and the time to convert a thousand small files, beside their library's time to read them.

    python bench/meshes.py [plate] [speed]
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import meshio
import numpy as np
import pandas
import scipy

import mno_ext as mno
from mno_ext.data.conversion import Request, convert

STEP, CONDUCTIVITY = 0.055, 20.0
RANGES = {"cx": (0.4, 1.6), "cy": (0.3, 0.7), "radius": (0.08, 0.2), "h": (200, 1000)}
PLATE = Request(key="run", alpha=list(RANGES), u=["source"], y=["T"])
WAVES = np.array([(i / 2, j) for i in range(4) for j in range(3)][1:])


def source(amplitudes, points):
    waves = np.cos(np.pi * points[:, None] * WAVES).prod(-1) / (1 + (WAVES**2).sum(1) / 2)
    return 2000 * np.exp(waves @ amplitudes / 2)


def plate(rng, amplitudes, cx, cy, radius, h):
    """Linear elements for steady conduction in a 2 x 1 plate, which loses heat only into a hole."""
    grid = np.mgrid[0:2:37j, 0:1:19j].reshape(2, -1).T
    grid += rng.uniform(-0.2, 0.2, grid.shape) * STEP * (grid % [2, 1] > 0).all(1, keepdims=True)
    count = int(10.5 * radius / STEP)
    turns = np.exp(2j * np.pi * np.arange(count) / count)
    outside = np.linalg.norm(grid - [cx, cy], axis=1) > radius + 0.55 * STEP
    points = np.vstack([[cx, cy] + radius * np.c_[turns.real, turns.imag], grid[outside]])
    cells = scipy.spatial.Delaunay(points).simplices
    cells = cells[cells.max(1) >= count]

    def assembled(nodes, blocks):
        rows, columns = np.broadcast_arrays(nodes[:, :, None], nodes[:, None])
        entries = np.broadcast_to(blocks, rows.shape).ravel(), (rows.ravel(), columns.ravel())
        return scipy.sparse.csc_array(entries, shape=(len(points),) * 2)

    corners = np.dstack([np.ones(cells.shape), points[cells]])
    areas, slopes = abs(np.linalg.det(corners))[:, None, None] / 2, np.linalg.inv(corners)[:, 1:]
    rim = np.c_[:count, np.roll(np.r_[:count], 1)]
    matrix = assembled(cells, CONDUCTIVITY * areas * (slopes.transpose(0, 2, 1) @ slopes))
    matrix += assembled(rim, h * radius * abs(turns[1] - turns[0]) * (1 + np.eye(2)) / 6)
    heat = source(amplitudes, points)
    rise = scipy.sparse.linalg.spsolve(
        matrix, assembled(cells, areas * (1 + np.eye(3)) / 12) @ heat
    )
    fields = {"source": heat, "T": rise}
    return meshio.Mesh(np.pad(points, [(0, 0), (0, 1)]), [("triangle", cells)], fields)


def study(folder, count, seed, make=plate):
    """The files, with the table last, and each run's amplitudes."""
    folder.mkdir()
    rng, design = np.random.default_rng(seed), scipy.stats.qmc.LatinHypercube(4, seed=seed)
    rows = scipy.stats.qmc.scale(design.random(count), *zip(*RANGES.values(), strict=True))
    amplitudes, files = rng.normal(size=(count, len(WAVES))), []
    for number, row in enumerate(rows):
        files.append(folder / f"run_{number:04}.vtu")
        meshio.write(files[-1], make(rng, amplitudes[number], *row))
    table = pandas.DataFrame(rows, columns=list(RANGES)).assign(run=[each.stem for each in files])
    table.sample(frac=1, random_state=0).to_csv(folder / "runs.csv", index=False)
    return [*files, folder / "runs.csv"], amplitudes


def accuracy(folder):
    (train, amplitudes), (test, _) = study(folder / "train", 200, 0), study(folder / "test", 40, 1)
    print(*convert(train, folder / "data.npz", PLATE).notes, sep="\n")
    data = mno.load_data(folder / "data.npz")
    sensors = np.stack(list(data.schema.u[0].sensors.values()), 1)
    exact = np.array([source(each, sensors) for each in amplitudes])
    errors = np.linalg.norm(data.u.numpy() - exact, axis=1) / np.linalg.norm(exact, axis=1)
    print(
        f"source at the sensors, those in the hole included: {errors.mean():.2%} from its formula"
    )
    for name in ("on the reference shape", "in physical coordinates"):
        model = mno.fit(data, "kernel", progress=False)
        print(f"kernel {name}: {mno.evaluate(model, test).relative_l2['mean']:.2%}")
        data.schema = replace(data.schema, domain=None)


def speed(folder, count=1000):
    def timed(name, files, read, request):
        start = time.perf_counter()
        for file in files[:-1]:
            read(file)
        middle = time.perf_counter()
        convert(files, folder / "data.npz", request, overwrite=True)
        reading, converting = middle - start, time.perf_counter() - middle
        print(f"{name}: read in {reading:.2f} s, converted in {converting:.2f} s")

    files, _ = study(folder / "own", count, 0)
    timed("VTU, each its own shape", files, meshio.read, PLATE)
    mesh = meshio.read(files[0])
    timed("VTU, one mesh", study(folder / "one", count, 0, lambda *_: mesh)[0], meshio.read, PLATE)
    tables = [file.with_suffix(".csv") for file in files[:-1]]
    for file in tables:
        values = np.column_stack([mesh.points[:, :2], *mesh.point_data.values()])
        np.savetxt(file, values, delimiter=",", header="x,y,source,T", comments="")
    request = replace(PLATE, u=["source[n]"], x=["x[n]", "y[n]"], y=["T[n]"])
    timed("CSV", [*tables, files[-1]], lambda f: np.loadtxt(f, delimiter=",", skiprows=1), request)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["plate", "speed"]:
        with tempfile.TemporaryDirectory() as temporary:
            {"plate": accuracy, "speed": speed}[part](Path(temporary))
