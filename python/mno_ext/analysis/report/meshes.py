"""Truth, prediction and error drawn on a run's own mesh: flat, or as its surface in space."""

from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from torch import Tensor

from mno_ext.analysis.prediction_meshes import on_mesh
from mno_ext.analysis.report.plots import THINNEST, label_row, literal, map_styles, panels
from mno_ext.data.conversion.meshes import mesh_columns
from mno_ext.data.formats.meshes import CELL, Mesh
from mno_ext.data.geometry.skin import facets
from mno_ext.schema import Schema

MAX_TRIANGLES = {2: 500_000, 3: 40_000}  # by dimension: about a second for each picture
_WIDE = 0.7  # a domain that is lower than this for its width has its colour bar below
_OUTLINED = 3000  # the edges of more triangles would hide the field


def mesh_figure(
    mesh: Mesh, x: Tensor, cases: dict[str, tuple[Tensor, Tensor]], schema: Schema
) -> Figure | None:
    """Like `field_figure`, at the last time. None for a mesh of lines, or one that is too large."""
    place, columns = mesh_columns(schema)
    found = facets(mesh, 3) if len(columns) > 1 else None
    if found is None or len(found[0]) > MAX_TRIANGLES[len(columns)]:
        return None
    (triangles, cells, _), points, names = found, x.double().numpy(), schema.titles("x")
    others = [k for k in range(len(names)) if k not in columns]
    last = points[:, others].max(0)
    rows = (points[:, others] == last).all(1)
    when = "".join(f", {names[k]} = {value:.4g}" for k, value in zip(others, last, strict=True))
    nodes = mesh.points[:, list(columns.values())].astype(float)
    wanted = (mesh.centres if place == CELL else mesh.points)[:, list(columns.values())]
    figure, grid = panels(len(cases), 3, 3.1)
    for row, (title, pair) in zip(grid, cases.items(), strict=True):
        given = {kind: each.double().numpy()[rows] for kind, each in zip("tp", pair, strict=True)}
        fields = on_mesh(points[rows][:, list(columns)], wanted, given)
        label_row(row[0], title)
        for axes, (heading, (values, style)) in zip(
            row, map_styles(*fields.values()).items(), strict=True
        ):
            colours = values[cells] if place == CELL else values[triangles].mean(1)
            known = np.isfinite(colours)
            if len(columns) == 3:
                axes = _solid(axes, nodes, triangles[known], colours[known], style)
                axes.set_zlabel(literal(names[list(columns)[2]]))
            else:
                shown = colours[known] if place == CELL else np.nan_to_num(values)
                _flat(axes, nodes, triangles[known], shown, style, place)
                if len(triangles) == len(mesh.centres) <= _OUTLINED:  # the cells are triangles
                    axes.triplot(*nodes.T, triangles, color="black", linewidth=0.15, alpha=0.3)
            horizontal, vertical, *_ = (literal(names[k]) for k in columns)
            axes.set(title=literal(heading + when), xlabel=horizontal, ylabel=vertical)
    return figure


def _flat(
    axes: Any, nodes: np.ndarray, triangles: np.ndarray, values: np.ndarray, style: Any, place: str
) -> None:
    if place == CELL:
        drawn = axes.tripcolor(*nodes.T, triangles, facecolors=values, **style)
    else:
        drawn = axes.tripcolor(*nodes.T, triangles, values, shading="gouraud", **style)
    width, height = np.ptp(nodes, axis=0)
    axes.margins(0)
    axes.set_aspect("equal" if 1 / THINNEST < height / width < THINNEST else "auto")
    side = {"location": "bottom", "pad": 0.25} if height < _WIDE * width else {}
    axes.figure.colorbar(drawn, ax=axes, **side)


def _solid(
    flat: Any, nodes: np.ndarray, triangles: np.ndarray, values: np.ndarray, style: Any
) -> Any:
    """In new axes, which take the place of the `flat` ones."""
    figure, cell = flat.figure, flat.get_subplotspec()
    flat.remove()
    axes = figure.add_subplot(cell, projection="3d")
    scale = ScalarMappable(Normalize(style["vmin"], style["vmax"]), style.get("cmap"))
    colours = scale.to_rgba(values)
    axes.add_collection3d(
        Poly3DCollection(nodes[triangles], facecolors=colours, edgecolors=colours, linewidths=0.2)
    )
    sides = np.ptp(nodes, axis=0)
    axes.auto_scale_xyz(*nodes.T)
    axes.set_box_aspect(sides.clip(sides.max() / THINNEST))
    axes.locator_params(nbins=2)
    figure.colorbar(scale, ax=axes, pad=0.25, shrink=0.7)
    return axes
