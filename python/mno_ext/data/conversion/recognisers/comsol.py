"""COMSOL's text export. A solution is a sample, and every expression is an output."""

import numpy as np

from mno_ext.data.conversion.recognisers.contents import Contents, Doubt, Reading, spec
from mno_ext.data.conversion.recognisers.file_names import add_parameters
from mno_ext.data.formats.comsol import COORDINATES, TIMES
from mno_ext.data.formats.dialect import SOLUTIONS

_PLOTTED = ("Height", "Color")  # a plot's export joins all its curves in one such column
_EIGENVALUES = ("lambda", "Eigenfrequency", "Eigenvalue")


def export(contents: Contents) -> Reading | None:
    dims = {n: entry.array.dims or () for n, entry in contents.entries.items() if "@" not in n[1:]}
    if not all(map(contents.all_have, [COORDINATES, *dims])):
        return None
    nodes = list(contents.first[COORDINATES].entries or ())
    swept = [name for name in dims if dims[name] == (SOLUTIONS,)]
    times = [name for name in dims if dims[name] in ((TIMES,), (SOLUTIONS, TIMES))]
    # An expression that only repeats a coordinate or a parameter is no output.
    given = [*nodes, *swept, *times]
    aside = [name for name in dims if _bare(name) in map(_bare, given)]
    outputs = [name for name in dims if name not in aside]
    if not outputs or any(name in _PLOTTED for name in outputs):
        return None
    values = contents.read_all(given, probed=outputs)
    is_timed = any(each.shape[-1] > 1 for name in times for each in values[name])
    # At one time only, the time is a parameter like the others.
    varying = [
        name
        for name in swept + times * (not is_timed)
        if len(np.unique(np.concatenate(values[name], axis=None))) > 1
    ]
    if any(name in _EIGENVALUES or np.iscomplexobj(values[name][0]) for name in varying):
        raise Doubt("The solutions seem to be eigenmodes, whose eigenvalues are no parameters.")
    reading = Reading([spec("alpha", name, "sample") for name in varying], aside=aside)
    add_parameters(reading, contents, [np.array([v.mean() for v in values[n]]) for n in varying])
    axes = ["point", "sample"] if swept or times else ["point"]
    if is_timed and not reading.specs:
        reading.specs.append(spec("alpha", times[0], "sample"))
        reading.notes.append("Nothing varies but the time, so each time is a sample.")
    elif is_timed:
        own = any(each.ndim > 1 for each in values[times[0]])
        reading.specs.append(spec("x", times[0], *["sample"] * own, "t"))
        axes.append("t")
    reading.specs += [spec("x", name, "point") for name in contents.spread(nodes, values)]
    for name in outputs:
        channels = ["channel"] * bool(contents.entries[name].array.entries)
        reading.specs.append(spec("y", name, *axes, *channels))
    if any(np.isnan(each).any() for name in (*outputs, *times) for each in values[name]):
        reading.options = ["--mask-missing"]
        reading.notes.append("Points without a value, as outside the geometry, are left out.")
    return reading


def _bare(name: str) -> str:
    return name.removeprefix("@").partition(" (")[0]
