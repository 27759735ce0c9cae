"""Arrays with conventional names: in one file, or in a file, folder or group for each run."""

from collections.abc import Sequence

from mno_ext.data.conversion.catalog import Unit
from mno_ext.data.conversion.recognisers.contents import MAX_CHANNELS, Contents, Reading, spec
from mno_ext.data.conversion.recognisers.names import LISTS, word
from mno_ext.data.conversion.recognisers.roles import Roles, roles_of
from mno_ext.data.conversion.specs import FILE, Spec
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.tables import ROWS

Key = tuple[int, str | None]  # what ties an axis to the output's: its size, and its declared name


def arrays(contents: Contents) -> Reading | None:
    roles = roles_of(contents)
    if not roles or roles.lacks_start:
        return None
    names = [*roles.arrays, *roles.alpha]
    if any(
        contents.entries[name].array.entries or contents.entries[name].array.dims == (ROWS,)
        for name in names
    ):
        return None
    units = contents.units(names)
    shared = {name for name in names if len(contents.entries[name].matches) == 1 < len(units)}
    specs, *others = [_specs(roles, names, u, shared, len(units)) for u in units] or [None]
    if not specs or any(other != specs for other in others):
        return None
    by_file = [s.name for s in specs if FILE in s.axis_names]
    notes = [f"The entries of {name} must follow the runs' names in order." for name in by_file]
    return Reading(specs, notes=notes)


def _specs(
    roles: Roles, names: Sequence[str], unit: Unit, shared: set[str], runs: int
) -> list[Spec] | None:
    """None unless each axis of each array can be only one axis of the output."""
    found = {name: match.array for name, match in zip(names, unit, strict=True)}
    declared = all(a.dims and ROWS not in a.dims for a in found.values() if a.size > 1)
    keys = {name: _keys(array, declared) for name, array in found.items()}
    if any(len(set(own)) < len(own) for own in keys.values()):
        return None
    axes = _output_axes(roles, keys, shared, runs)
    if not axes or shared & set(roles.u):
        return None
    specs = [spec("x", name, axes[keys[name][0]]) for name in roles.x]
    samples = {"sample"} & set(axes.values())
    for name in roles.u:
        own = [axes.get(key, "") for key in keys[name]]
        if not all(own) or not samples < set(own):
            return None
        specs.append(spec("u", name, *own))
    for name in roles.alpha:
        own = [
            FILE if name in shared and key[0] == runs else axes.get(key, "parameter")
            for key in keys[name]
        ]
        needed = [FILE] if name in shared else [*samples] * bool(own or runs == 1)
        allowed = [needed, [*needed, "parameter"]] if word(name) in LISTS else [needed]
        if sorted(own) not in map(sorted, allowed):
            return None
        specs.append(spec("alpha", name, *own))
    return [*specs, spec("y", roles.y, *(axes[key] for key in keys[roles.y]))]


def _keys(array: Array, declared: bool) -> list[Key]:
    dims = array.dims if declared and array.dims else [None] * len(array.shape)
    return [(size, dim) for size, dim in zip(array.shape, dims, strict=True) if size > 1]


def _output_axes(
    roles: Roles, keys: dict[str, list[Key]], shared: set[str], runs: int
) -> dict[Key, str] | None:
    """The coordinates name the axes of points. What is left must count the samples."""
    axes = {keys[n][0]: word(n).replace("grid", "point") for n in roles.x if len(keys[n]) == 1}
    if len(axes) < len(roles.x) or not set(axes) <= set(keys[roles.y]):
        return None
    left = [key for key in keys[roles.y] if key not in axes]
    # Where each run has its own arrays, an axis may as well list channels or parameters.
    counting = [n for n in roles.alpha if runs == 1 or (word(n) not in LISTS and n not in shared)]
    samples = [key for key in left if any(key in keys[name] for name in counting)]
    if runs == 1 and not samples and axes:
        samples = left
    points = [key for key in left if key not in samples]
    if len(samples) > 1 or (runs == 1 and not samples):
        return None
    if points and (axes or len(points) > 1 or points[0][0] <= MAX_CHANNELS):
        return None
    return axes | dict.fromkeys(samples, "sample") | dict.fromkeys(points, "point")
