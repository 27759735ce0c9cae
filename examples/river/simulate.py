"""The solver of the tutorial: a pollutant that is discharged into a winding river.

It solves `v . grad c - mixing * laplace c + uptake * c = discharge` with linear finite elements,
and writes its results as many solvers do: a VTU file for each run, and a table of the parameters.
"""

import argparse
from pathlib import Path

import meshio
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.stats import qmc

LENGTH, WIDTH, SWING = 100.0, 20.0, 8.0  # of the river, in m
RANGES = {
    "speed": (0.2, 0.6),  # m/s
    "mixing": (0.1, 0.5),  # m^2/s
    "outfall": (6.0, 14.0),  # m from the right bank
}

along, across = np.mgrid[0:LENGTH:61j, 0:WIDTH:15j]
nodes = np.arange(along.size).reshape(along.shape)
a, b, c, d = nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]
triangles = np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)
along, across = along.ravel(), across.ravel()
phase = 2 * np.pi * along / LENGTH
points = np.stack([along, across + SWING * np.sin(phase), 0 * along], -1)
flow = np.stack([np.ones_like(along), SWING * 2 * np.pi / LENGTH * np.cos(phase)], -1)

corners = np.insert(points[triangles, :2], 0, 1, axis=-1)
areas, gradients = np.linalg.det(corners) / 2, np.linalg.inv(corners)[:, 1:]
node_areas = np.bincount(triangles.ravel(), areas.repeat(3) / 3)


def solve(speed, mixing, outfall, uptake):
    transport = (
        speed * flow[triangles] @ gradients / 3 + mixing * gradients.swapaxes(1, 2) @ gradients
    )
    places = triangles.repeat(3, 1).ravel(), np.tile(triangles, 3).ravel()
    matrix = sparse.csr_array(((areas[:, None, None] * transport).ravel(), places))
    matrix = matrix + sparse.diags(node_areas * uptake)
    discharge = np.exp(-((along - 15) ** 2 + (across - outfall) ** 2) / 32)
    free, concentration = along > 0, np.zeros_like(along)  # the water arrives clean
    concentration[free] = spsolve(matrix[free][:, free], (node_areas * discharge)[free])
    return concentration


def draw_uptake(rng):
    """The rate, in 1/s, at which three beds of reeds take the pollutant out of the water."""
    beds = [(35, WIDTH), (55, 0), (80, WIDTH)]
    shapes = [np.exp(-((along - s) ** 2 + (across - n) ** 2) / 200) for s, n in beds]
    return rng.uniform(0, 0.03, len(beds)) @ shapes


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="a new folder")
parser.add_argument("--runs", type=int, default=60)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--unsolved", action="store_true", help="write only the inputs")
arguments = parser.parse_args()
arguments.folder.mkdir()

rng = np.random.default_rng(arguments.seed)
design = qmc.LatinHypercube(len(RANGES), seed=rng).random(arguments.runs)
table = pd.DataFrame(qmc.scale(design, *zip(*RANGES.values(), strict=True)), columns=[*RANGES])
table = table.round(3).rename("run_{:03d}".format).rename_axis("run")
for name, parameters in table.iterrows():
    fields = {"uptake": draw_uptake(rng)}
    if not arguments.unsolved:
        fields["concentration"] = solve(**parameters, **fields)
    mesh = meshio.Mesh(points, [("triangle", triangles)], point_data=fields)
    mesh.write(arguments.folder / f"{name}.vtu")
table.to_csv(arguments.folder / "cases.csv")
print(f"Wrote the meshes and cases.csv to {arguments.folder}")
