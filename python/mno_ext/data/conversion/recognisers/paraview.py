"""The CSV that ParaView saves for point data: `Points:0` to `Points:2`, and the fields."""

import re

import numpy as np

from mno_ext.data.conversion.recognisers.contents import Contents, Doubt, Reading, spec
from mno_ext.data.conversion.recognisers.file_names import add_parameters
from mno_ext.data.formats.dialect import ROWS

_VALID, _TIME = "vtkValidPointMask", "Time"
# What ParaView's writer, its spreadsheet view and its filters add to a solver's fields.
_ADDED = re.compile(
    r"vtk[A-Z].*|TimeStep|arc_length|(Point|Cell|Row|Process) ID|Cell Type|Block (Name|Number)"
    r"|(Global|Pedigree)(Node|Element|Point|Cell)?Ids?|(Object|Process|Point|Cell)Ids?"
    r"|(Structured Coordinates|Normals|TCoords|Texture ?Coordinates)[:_](\d|\*|Magnitude)"
)


def points(contents: Contents) -> Reading | None:
    """Save Data writes `U:0` for a component, and the spreadsheet view `U_0`."""
    mark = next((mark for mark in ":_" if contents.all_have(f"Points{mark}0")), None)
    columns = [n for n, entry in contents.entries.items() if ROWS in (entry.array.dims or ())]
    nodes = [name for name in columns if re.fullmatch(f"Points{mark}[012]", name)]
    if not mark or len(nodes) < 2 or not all(map(contents.all_have, columns)):
        return None
    added = [name for name in columns if _ADDED.fullmatch(name) or _is_length(name, contents)]
    times = [name for name in columns if name == _TIME]
    outputs = [name for name in columns if name not in (*nodes, *added, *times)]
    if not outputs or any(contents.entries[name].array.problem for name in (*nodes, *outputs)):
        return None
    values = contents.read_all([*nodes, *times], probed=outputs)
    if not (x := contents.spread(nodes, values)):
        return None
    for name in outputs:
        if all(np.ptp(each) == 0 for each in values[name]) and contents.spread([name], values):
            raise Doubt(f"{name} is one number in each file, so it may be a parameter.")
    reading, stated = Reading([], aside=[*nodes, *added, *times]), []
    if times and any(np.ptp(each) > 0 for each in values[_TIME]):
        x = [_TIME, *x]
    elif contents.spread(times, values):
        stated = [np.array([each[0] for each in values[_TIME]])]
    add_parameters(reading, contents, stated)
    if stated:
        if len(np.unique(stated)) == len(stated[0]) and reading.specs:
            raise Doubt("Time differs between the files, and may or may not be a parameter.")
        reading.specs.append(spec("alpha", _TIME, 0))
        reading.options = ["--rename", f"{_TIME}[0]={_TIME}"]
    reading.specs += [spec("x", name, "point") for name in x]
    for name in outputs:
        reading.specs.append(spec("y", name, *("point", "channel")[: len(contents.shape(name))]))
    reading.specs += [spec("mask", name, "point") for name in columns if name == _VALID]
    return reading


def _is_length(name: str, contents: Contents) -> bool:
    """The magnitude of a vector whose components are there too."""
    match = re.fullmatch(r"(.+[:_])Magnitude", name)
    return bool(match and f"{match[1]}0" in contents.first)
