"""One recogniser for each known layout. They take the roles from names, shapes and declarations.

A recogniser takes the `Contents` of the files and returns a `Reading`, or None; it raises `Doubt`
if it knows the layout but not the roles. To add a layout, write one and list it here. It need not
check that it has used every array: `recognise` does.
"""

from collections.abc import Callable

from mno_ext.data.conversion.recognisers import (
    comsol,
    deepxde,
    named,
    neuraloperator,
    paraview,
    pdebench,
    runs,
    tables,
    the_well,
)
from mno_ext.data.conversion.recognisers.contents import Contents, Reading
from mno_ext.data.conversion.recognisers.flattened import check_not_flattened

RECOGNISERS: dict[str, Callable[[Contents], Reading | None]] = {
    "a mesh for each run": runs.meshes,
    "a table for each run, and one of their parameters": runs.point_tables,
    "a table of parameters and one of results": runs.two_tables,
    "DeepXDE's aligned layout": deepxde.aligned,
    "DeepXDE's unaligned layout": deepxde.unaligned,
    "The Well's layout": the_well.trajectories,
    "PDEBench's 1-D layout": pdebench.tensor,
    "PDEBench's Darcy flow": pdebench.darcy,
    "PDEBench's compressible flow": pdebench.compressible,
    "PDEBench's incompressible flow": pdebench.incompressible,
    "PDEBench's layout with a group for each run": pdebench.groups,
    "neuraloperator's layout": neuraloperator.pair,
    "COMSOL's text export": comsol.export,
    "ParaView's CSV": paraview.points,
    "a table of inputs and one of outputs": tables.pair,
    "a tall table": tables.tall,
    "a wide table": tables.wide,
    "arrays with conventional names": named.arrays,
}


def recognise(contents: Contents) -> tuple[str, Reading] | None:
    """The first layout that accounts for all the data."""
    for layout, recogniser in RECOGNISERS.items():
        if (reading := recogniser(contents)) and contents.is_explained_by(reading):
            check_not_flattened(contents, reading)
            return layout, reading
    return None
