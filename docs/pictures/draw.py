"""Draw the tutorial's pictures from the files that its commands leave.

    python docs/pictures/draw.py examples/river

`render.py` makes the one that comes from ParaView.
"""

import argparse
import base64
import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
import meshio
import numpy as np
import pandas as pd
from PIL import Image

BLUE = "#1f6fb2"


def runs(folder):
    table = pd.read_csv(folder / "runs/cases.csv", index_col="run").iloc[[0, 2, 4]]
    meshes = [meshio.read(folder / f"runs/{name}.vtu") for name in table.index]
    figure, axes = plt.subplots(2, 3, figsize=(9, 2.9), layout="constrained")
    fields = {"uptake": ("input", "Greens"), "concentration": ("output", "viridis")}
    for row, (name, (role, colours)) in zip(axes, fields.items(), strict=True):
        style = {"cmap": colours, "vmin": 0, "vmax": max(m.point_data[name].max() for m in meshes)}
        for axis, mesh in zip(row, meshes, strict=True):
            shape = *mesh.points.T[:2], mesh.cells_dict["triangle"]
            drawn = axis.tripcolor(*shape, mesh.point_data[name], shading="gouraud", **style)
            axis.set(aspect="equal", xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(f"{role}:\n{name}")
        figure.colorbar(drawn, ax=row, shrink=0.85, aspect=10, pad=0.01)
    for axis, (name, case) in zip(axes[0], table.iterrows(), strict=True):
        values = ", ".join(f"{key} {value:.2g}" for key, value in case.items())
        axis.set_title(f"{name}\n{values}", fontsize=10)
    return figure


def bands(folder):
    figure, axes = plt.subplots(1, 4, figsize=(9, 2.8), layout="constrained")
    for number, axis in enumerate(axes):
        mesh = meshio.read(folder / f"checked_run_{number:03}.vtu")
        line = np.isclose(mesh.points[:, 0], 50)  # across the river, halfway down
        y, low, high, true = (
            mesh.point_data[f"concentration{kind}"][line] for kind in ("", "_low", "_high", "_true")
        )
        across = mesh.points[line, 1]
        axis.fill_between(across, low, high, color=BLUE, alpha=0.25, lw=0, label="90% band")
        axis.plot(across, y, color=BLUE, lw=1, label="model")
        axis.plot(across, true, "k.", ms=4, label="solver")
        axis.set_title(f"run_{number:03}", fontsize=10)
    axes[0].set_ylabel("concentration")
    axes[0].legend(frameon=False, fontsize=9)
    figure.supxlabel("metres from the right bank", fontsize=10)
    return figure


def worst_case(folder):
    page = (folder / "model/report.html").read_text("utf-8")
    return base64.b64decode(re.search(r'the worst case" src="[^,]*,([^"]*)', page)[1])


def png(figure):
    figure.savefig(buffer := io.BytesIO(), dpi=100)
    return buffer.getvalue()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the tutorial was run")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    folder = arguments.folder
    pictures = {
        "runs": png(runs(folder)),
        "bands": png(bands(folder)),
        "report": worst_case(folder),
    }
    for name, content in pictures.items():
        image = Image.open(io.BytesIO(content)).convert("RGB")
        image.quantize(256, Image.Quantize.MAXCOVERAGE).save(
            arguments.out / f"{name}.png", optimize=True
        )
