"""Write a meshio mesh with its fields, or a time series of them, atomically."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np

from mno_ext._files import atomic_write

SUFFIXES = (".vtu", ".vtk", ".xdmf", ".pvd")


def write(path: Path, times: Sequence[float], steps: Sequence[Any], overwrite: bool) -> None:
    """A .pvd file lists a .vtu for each time, which are written beside it."""
    import meshio

    suffix = path.suffix.lower()
    if len(steps) > 1 and suffix not in (".xdmf", ".pvd"):
        raise ValueError(f"{path} cannot hold {len(steps)} times; write a .pvd or .xdmf file")
    with ExitStack() as stack:
        temporary = stack.enter_context(atomic_write(path, overwrite))
        try:
            if suffix == ".pvd":
                root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
                listing = ElementTree.SubElement(root, "Collection")
                for number, (time, step) in enumerate(zip(times, steps, strict=True)):
                    name = f"{path.stem}_{number:04}.vtu"
                    ElementTree.SubElement(listing, "DataSet", timestep=repr(time), file=name)
                    own = stack.enter_context(atomic_write(path.with_name(name), overwrite))
                    meshio.vtu.write(own, _plain(step, _for_xml))
                ElementTree.ElementTree(root).write(temporary, "utf-8", xml_declaration=True)
            elif suffix == ".vtu":
                meshio.vtu.write(temporary, _plain(steps[0], _for_xml))
            elif suffix == ".vtk":  # ParaView refuses the integers that meshio writes in 5.1
                mesh = _plain(steps[0], lambda name: quote(name, "[]()/"))
                meshio.vtk.write(temporary, mesh, fmt_version="4.2")
            elif len(steps) == 1:  # with its values inside, so that it is one file
                meshio.xdmf.write(temporary, _plain(steps[0], str), data_format="XML")
            else:
                with meshio.xdmf.TimeSeriesWriter(temporary, "XML") as writer:
                    writer.write_points_cells(steps[0].points, steps[0].cells)
                    for time, step in zip(times, (_plain(s, str) for s in steps), strict=True):
                        writer.write_data(time, step.point_data, step.cell_data)
        except (meshio.ReadError, meshio.WriteError, KeyError) as error:
            raise ValueError(
                f"{path} cannot hold this mesh or its fields ({error}); try .vtu"
            ) from None


def _for_xml(name: str) -> str:
    """meshio writes a name into a .vtu file as it is."""
    return escape(name, {'"': "&quot;"}).encode("ascii", "xmlcharrefreplace").decode()


def _plain(mesh: Any, spelt: Callable[[str], str]) -> Any:
    """In three dimensions, and with a tensor's components in a row."""
    import meshio

    def flat(values: np.ndarray) -> np.ndarray:
        is_short = values.dtype.kind in "biu" and values.dtype.itemsize < 4  # XDMF's text lacks it
        values = values.astype(np.int32 if is_short else values.dtype.newbyteorder("="), copy=False)
        return values.reshape(len(values), -1) if values.ndim > 2 else values

    return meshio.Mesh(
        np.pad(flat(mesh.points), [(0, 0), (0, 3 - mesh.points.shape[1])]),
        mesh.cells or [("vertex", np.arange(len(mesh.points))[:, None])],
        {spelt(name): flat(values) for name, values in mesh.point_data.items()},
        {spelt(name): list(map(flat, blocks)) for name, blocks in mesh.cell_data.items() if blocks},
    )
