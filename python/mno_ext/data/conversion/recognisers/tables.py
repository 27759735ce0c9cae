"""Tables in which every column has a conventional name."""

import re

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME
from mno_ext.data.conversion.recognisers.contents import MAX_CHANNELS, Contents, Reading, spec
from mno_ext.data.conversion.recognisers.names import ID
from mno_ext.data.conversion.recognisers.roles import Roles, roles_of
from mno_ext.data.conversion.specs import FILE, ROW, Spec
from mno_ext.data.formats.tables import ROWS


def tall(contents: Contents) -> Reading | None:
    """A row is a point, so there are columns of coordinates."""
    roles = _roles(contents)
    if not roles or not roles.x or any(len(contents.shape(n)) != 1 for n in roles.arrays):
        return None
    if contents.named("id", "seed"):
        return None  # the one may number the rows, and the other may recur in several runs
    in_rows = [name for name in roles.alpha if not name.startswith(FILENAME)]
    group = [spec("group", name, ROW) for name in contents.of_kind(ID)]
    if roles.u and not group:
        if in_rows or len(contents.catalog.arrays) == 1:
            return None  # nothing says where one function ends
        group = [Spec("group", FILE)]
    # A function over time may be wanted at some rows only. Without a column of runs, and in one
    # file, the table says that the parameters alone tell the samples apart.
    by_parameters = in_rows and not group and len(contents.catalog.arrays) == 1
    if (roles.u and roles.evolves) or (roles.lacks_start and not by_parameters):
        return None
    specs = _parameters(contents, roles, ROW) + [spec("u", name, ROW) for name in roles.u]
    specs += [spec("x", name, ROW) for name in roles.x]
    reading = Reading([*specs, spec("y", roles.y, ROW), *group])
    if roles.lacks_start:
        reading.notes.append(
            "If the samples start from different states, those are an input too; see --sensors."
        )
    return reading


def wide(contents: Contents) -> Reading | None:
    """A row is a sample, and a function is a run of numbered columns."""
    roles = _roles(contents)
    if not roles or roles.x or any(len(contents.shape(name)) != 2 for name in roles.u):
        return None
    specs = _parameters(contents, roles, "sample")
    specs += [spec("u", name, "sample", f"sensor{k or ''}") for k, name in enumerate(roles.u)]
    if len(contents.shape(roles.y)) == 1:
        return Reading([*specs, spec("y", roles.y, "sample")])
    header = f"{roles.y}@header"  # the numbers in the columns' names
    if (np.diff(contents.catalog.find(header)[0].array.read()) != 1).any():
        specs.append(spec("x", header, "point"))
    return Reading([*specs, spec("y", roles.y, "sample", "point")])


def pair(contents: Contents) -> Reading | None:
    """Two tables without headers and with a row for each sample, named like `wing_inputs.dat` and
    `wing_outputs.dat`. Many columns of inputs could as well be a function."""
    matrices = [n for n, entry in contents.entries.items() if entry.array.dims == (ROWS, n)]
    for inputs, outputs in (matrices, matrices[::-1]) if len(matrices) == 2 else ():
        twins = [re.sub("input", "output", inputs), re.sub("Input", "Output", inputs)]
        (rows, parameters), (samples, width) = contents.shape(inputs), contents.shape(outputs)
        if outputs in twins and rows == samples and max(parameters, width) <= MAX_CHANNELS:
            alpha = spec("alpha", inputs, "sample", "parameter")
            return Reading([alpha, spec("y", outputs, "sample", "channel")])
    return None


def _roles(contents: Contents) -> Roles | None:
    """None unless every file is a table with a header, and with the same columns."""
    for name, entry in contents.entries.items():
        is_column = entry.array.dims == (ROWS,) or entry.array.entries
        in_all = len(entry.matches) == len(contents.catalog.arrays)
        if not (in_all and (is_column or name.startswith(FILENAME))):
            return None
    return roles_of(contents)


def _parameters(contents: Contents, roles: Roles, axis: str) -> list[Spec]:
    return [spec("alpha", n, *(axis, "parameter")[: len(contents.shape(n))]) for n in roles.alpha]
