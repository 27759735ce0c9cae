"""The Well's HDF5 files, whose attributes declare the parameters and the axes of every field.

A field that changes in time is an output, and its first state is an input. One that does not
change, such as a material's density, is an input.
"""

import re
from collections.abc import Mapping

import numpy as np

from mno_ext.data.conversion.recognisers.contents import Contents, Doubt, Reading, spec
from mno_ext.data.conversion.recognisers.file_names import add_parameters
from mno_ext.data.conversion.recognisers.names import FIRST_STATE
from mno_ext.data.conversion.specs import ROW, Spec, is_point_axis
from mno_ext.data.formats.arrays import Array
from mno_ext.data.formats.hdf5 import text_attributes
from mno_ext.data.formats.source import Source

_GROUPS = ("boundary_conditions/", "dimensions/", "scalars/", *(f"t{k}_fields/" for k in range(3)))
_FIELD = re.compile(r"t([012])_fields/[^/@]+")
_TIME = "dimensions/time"


def trajectories(contents: Contents) -> Reading | None:
    if not all(map(contents.all_have, (_TIME, "@n_spatial_dims"))):
        return None
    files = [_File(source, arrays, contents) for source, arrays in contents.each_file()]
    first = files[0]
    for file in files:
        if file.specs != first.specs or file.setting != first.setting:
            raise Doubt(f"{file.path} and {first.path} differ in their fields or their boundaries.")
    if not any(each.role == "y" for each in first.specs):
        return None
    structure = [
        name for name in contents.entries if "@" in name or name.startswith(("*", *_GROUPS))
    ]
    reading = Reading(list(first.specs), notes=[FIRST_STATE, *first.notes], structure=structure)
    stated = list(np.transpose([file.values for file in files]))
    return add_parameters(reading, contents, stated, complete=True)


class _File:
    """`setting` is what must be the same in all the files, and `values` are its parameters."""

    def __init__(self, source: Source, arrays: Mapping[str, Array], contents: Contents) -> None:
        self.path, self.arrays, self.texts = source.path, arrays, text_attributes(source.path)
        self.is_alone, self.notes = len(contents.sources) == 1, list[str]()
        self.count = int(arrays["@n_trajectories"].read()) if "@n_trajectories" in arrays else 0
        dims = self.texts.get("dimensions@spatial_dims", [])
        if not dims or not all(f"dimensions/{dim}" in arrays for dim in dims):
            raise Doubt(f"{self.path} does not declare its coordinates, as The Well's files do.")
        self.sizes = {
            dim if _is_free(dim) else f"axis{k}": arrays[f"dimensions/{dim}"].shape[-1]
            for k, dim in enumerate(dims)
        }
        self.specs = self._parameters()
        self.values = [float(arrays[each.name].read().mean()) for each in self.specs]
        for name, axis in zip(["time", *dims], ["t", *self.sizes], strict=True):
            self.specs.append(self._coordinate(f"dimensions/{name}", axis))
        fields = [match for name in arrays if (match := _FIELD.fullmatch(name))]
        self.specs += [each for match in fields for each in self._field(match[0], int(match[1]))]
        self.setting = self._boundaries(), self.texts.get("@dataset_name")

    def _varies(self, name: str, along: str, usually: bool) -> bool:
        flag = self.arrays.get(f"{name}@{along}_varying")
        return bool(flag.read().all()) if flag else usually

    def _parameters(self) -> list[Spec]:
        """The scalars, and any declared parameter that is only an attribute."""
        specs = []
        for name in (n for n in self.arrays if re.fullmatch("scalars/[^/@]+", n)):
            if self._varies(name, "time", False) or self.arrays[name].problem:
                raise Doubt(f"{name} is not one number for a run; it may be an input or an output.")
            is_lone = self.count == 1 and self._varies(name, "sample", False)
            by_run = is_lone or self.arrays[name].size > 1
            specs.append(spec("alpha", name, *["sample"] * by_run))
        for key in self.texts.get("@simulation_parameters", []):
            if f"scalars/{key}" not in self.arrays and (array := self.arrays.get(f"@{key}")):
                if array.size > 1:
                    raise Doubt(f"@{key} has several values, for the runs or for one parameter.")
                specs.append(spec("alpha", f"@{key}"))
        return specs

    def _coordinate(self, name: str, axis: str) -> Spec:
        if name != _TIME and self._varies(name, "time", False):
            raise Doubt(f"{name} changes in time.")
        return spec("x", name, *["sample"] * (len(self.arrays[name].shape) > 1), axis)

    def _field(self, name: str, order: int) -> list[Spec]:
        by_run, by_time = (self._varies(name, along, True) for along in ("sample", "time"))
        flags = self.arrays.get(f"{name}@dim_varying")
        varying = np.broadcast_to(flags.read() if flags else True, len(self.sizes))
        sizes = {"sample": self.count} if by_run else {}
        sizes |= {"t": self.arrays[_TIME].shape[-1]} if by_time else {}
        sizes |= {axis: n for (axis, n), v in zip(self.sizes.items(), varying, strict=True) if v}
        if by_time and (not varying.all() or not (by_run or self.count == 1)):
            raise Doubt(f"{name} changes in time, but not like the outputs; it may be a forcing.")
        if not (by_run or by_time) and self.is_alone:
            self.notes.append(f"{name} is the same in every run, so it is not used.")
            return []
        # Axes of size one stand where a field does not vary, and at the end of some scalar fields.
        shape, axes = list(self.arrays[name].shape), list[str | int]()
        for axis, size in sizes.items():
            while shape[:1] == [1] and size > 1:
                axes.append(shape.pop(0) - 1)
            if not shape or size not in (0, shape.pop(0)):
                raise Doubt(f"The shape of {name} does not fit what its attributes declare.")
            axes.append(axis)
        long = [k for k, size in enumerate(shape) if size > 1]
        if len(long) > order:
            raise Doubt(f"The shape of {name} does not fit what its attributes declare.")
        specs = []
        for row in range(shape[long[0]] if len(long) == 2 else 1):  # a tensor, row by row
            rest: dict[int, str | int] = dict.fromkeys(long, row)
            rest |= dict.fromkeys(long[-1:], "channel")
            own = [*axes, *(rest.get(k, 0) for k in range(len(shape)))]
            specs.append(spec("u", name, *(0 if axis == "t" else axis for axis in own)))
            specs += [spec("y", name, *own)] * by_time
        return specs

    def _boundaries(self) -> dict[str, object]:
        """Their kinds and values. Masks differ with the resolution, so only those inside count."""
        found: dict[str, object] = {}
        for name, array in self.arrays.items():
            if not name.startswith(_GROUPS[0]):
                continue
            if name.endswith("@sample_varying") and array.read().any() and self.count != 1:
                raise Doubt(f"{name.partition('@')[0]} differs between runs, so it is an input.")
            if name.endswith("/values") and not array.problem:
                found[name] = np.unique(array.read()).tobytes()
        kinds = {name: text for name, text in self.texts.items() if name.endswith("@bc_type")}
        return found | {name: str(text).lower() for name, text in kinds.items()}


def _is_free(axis: str) -> bool:
    return axis.isidentifier() and is_point_axis(axis) and axis not in ("t", ROW)
