"""One recogniser for each known layout. They read names, shapes and declared axes, never values.

A recogniser takes the `Contents` of the files and returns a `Reading`, or None. To add a layout,
write one and list it here. It need not check that it has used every array: `recognise` does.
"""

from collections.abc import Callable

from mno_ext.data.conversion.recognisers import deepxde, named, neuraloperator, pdebench, tables
from mno_ext.data.conversion.recognisers.contents import Contents, Reading

RECOGNISERS: dict[str, Callable[[Contents], Reading | None]] = {
    "DeepXDE's aligned layout": deepxde.aligned,
    "DeepXDE's unaligned layout": deepxde.unaligned,
    "PDEBench's 1-D layout": pdebench.one_dimension,
    "PDEBench's layout with a group for each run": pdebench.groups,
    "neuraloperator's layout": neuraloperator.pair,
    "a tall table": tables.tall,
    "a wide table": tables.wide,
    "arrays with conventional names": named.arrays,
}


def recognise(contents: Contents) -> tuple[str, Reading] | None:
    """The first layout that accounts for all the data."""
    for layout, recogniser in RECOGNISERS.items():
        if (reading := recogniser(contents)) and contents.is_explained_by(reading):
            return layout, reading
    return None
