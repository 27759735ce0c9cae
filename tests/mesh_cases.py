"""Small studies on meshes, with outputs in closed form."""

import itertools
from pathlib import Path

import meshio
import numpy as np
import pandas
from scipy.spatial import Delaunay


def rectangle(width, height, step, rng, holes=()):
    """Triangles with round holes (x, y, radius), whose inner points are shaken."""
    axes = [np.linspace(0, side, round(side / step) + 1) for side in (width, height)]
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    inner = ((points > 0) & (points < [width, height])).all(1)
    points[inner] += rng.uniform(-0.2, 0.2, (inner.sum(), 2)) * step
    for *centre, radius in holes:
        angles = np.linspace(0, 2 * np.pi, max(12, int(10 * radius / step)), endpoint=False)
        outside = np.linalg.norm(points - centre, axis=1) > radius + 0.55 * step
        ring = centre + radius * np.c_[np.cos(angles), np.sin(angles)]
        points = np.vstack([points[outside], ring])
    triangles = Delaunay(points).simplices
    for *centre, radius in holes:
        triangles = triangles[np.linalg.norm(points[triangles].mean(1) - centre, axis=1) > radius]
    return points, [("triangle", triangles)]


def bricks(sides, counts):
    """Quadrilaterals or hexahedra."""
    axes = [np.linspace(0, side, count) for side, count in zip(sides, counts, strict=True)]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(sides))
    numbers = np.arange(len(points)).reshape(counts)
    ring = [(0, 0), (1, 0), (1, 1), (0, 1)]
    corners = [(*c, *k) for k in itertools.product((0, 1), repeat=len(sides) - 2) for c in ring]
    cells = [numbers[tuple(slice(k, k - 1 or None) for k in at)].ravel() for at in corners]
    return points, [("quad" if len(sides) == 2 else "hexahedron", np.stack(cells, 1))]


def in_space(points):
    return np.pad(points, [(0, 0), (0, 3 - points.shape[1])])


def plate(rng, holes=1):
    """The temperature rises from the rim of a hole, in proportion to the heat source's mean."""
    cx, radius, k, level, tilt = rng.uniform([0.6, 0.12, 1, 1, -0.4], [1.4, 0.25, 2, 2, 0.4])
    rims = [(cx, 0.5, radius), (0.2, 0.25, 0.1)][:holes]
    points, cells = rectangle(2, 1, 0.125, rng, rims)
    rise = 1 + np.log(np.linalg.norm(points - [cx, 0.5], axis=1) / radius)
    fields = {"source": level + tilt * (points[:, 0] - 1), "T": level * rise / k}
    return {"cx": cx, "radius": radius, "k": k}, meshio.Mesh(in_space(points), cells, fields)


def beam(rng, depth=()):
    """The load is a function of the share of the span, and the number of points varies."""
    span, k, a, b = rng.uniform([1, 1, 1, -0.5], [2, 2, 2, 0.5])
    points, cells = bricks((span, 0.2, *depth), (rng.integers(14, 22), 3, *[3] * len(depth)))
    first, second = np.sin(np.pi * np.c_[1:3] * points[:, 0] / span)
    fields = {"load": a * first + b * second, "sag": span**2 * (a * first + b * second / 4) / k}
    return {"span": span, "k": k}, meshio.Mesh(in_space(points), cells, fields)


def write_study(folder, make, count, seed=0, suffix=".vtu"):
    """The meshes, and cases.csv with their parameters in another order. Returns all the files."""
    Path(folder).mkdir()
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        parameters, mesh = make(rng)
        meshio.write(f"{folder}/run_{number:02}{suffix}", mesh)
        rows.append({"name": f"run_{number:02}"} | parameters)
    table = pandas.DataFrame(rows).sample(frac=1, random_state=0)
    table.to_csv(f"{folder}/cases.csv", index=False)
    return " ".join([*(f"{folder}/{row['name']}{suffix}" for row in rows), f"{folder}/cases.csv"])


def settings(folder, number):
    row = pandas.read_csv(f"{folder}/cases.csv", index_col="name").loc[f"run_{number:02}"]
    return "--set " + " ".join(f"{name}={value!r}" for name, value in row.to_dict().items())


def relative(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)
