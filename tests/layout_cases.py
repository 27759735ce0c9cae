"""Writers of small files in the layouts of other programs, and what `mno inspect` makes of them."""

import shlex
from pathlib import Path

import h5py
import numpy as np

from mno_ext.cli import main
from mno_ext.data import load_data
from mno_ext.data.conversion import inspect


def inspected(pattern="*"):
    return inspect(sorted(path for path in Path().rglob(pattern) if path.is_file()))


def proposed(pattern="*"):
    """The dataset that the proposed command writes."""
    found = inspected(pattern)
    assert found.commands, found.notes
    words = shlex.split(found.commands[0])
    assert main(words[1:]) == 0, words
    return load_data(words[-1])


def doubt(pattern="*"):
    """The notes, where no command is proposed."""
    found = inspected(pattern)
    assert not found.commands, found.commands
    return " ".join(found.notes)


def assert_holds(data, **expected):
    """Exactly these arrays, whatever their shapes."""
    assert set(data.arrays()) == set(expected)
    for name, values in expected.items():
        found = data.arrays()[name].flatten()
        np.testing.assert_allclose(found, np.ravel(values), rtol=1e-6, atol=1e-12, err_msg=name)


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def save_h5(path, arrays):
    """A name like `group@key` is an attribute."""
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            place, at, key = name.partition("@")
            if not at:
                file[name] = values
            elif place in file:
                file[place].attrs[key] = values
            else:
                file.require_group(place or "/").attrs[key] = values


def save_comsol(path, nodes, columns, delimiter=" ", length="m", ending="\n"):
    """Both are columns by title. Cells are padded to 25 characters, with at least one space."""
    titles, rows = [*nodes, *columns], list(zip(*nodes.values(), *columns.values(), strict=True))
    facts = {"Model": "box.mph", "Version": "COMSOL 6.1.0.252", "Date": "Jan 5 2024, 10:02"}
    facts |= {"Dimension": len(nodes), "Nodes": len(rows), "Expressions": len(columns)}
    facts |= {"Description": "Temperature, 压力", "Length unit": length}

    def line(cells):
        if delimiter == " ":
            return "".join(f"{cell:<24} " for cell in cells).rstrip()
        return delimiter.join(cells)

    def number(value):
        if np.iscomplexobj(value) and value.imag:
            return f"{value.real:.17G}{value.imag:+.17G}i"
        return "NaN" if np.isnan(value) else f"{np.real(value):.17G}"

    head = [
        f'% {key},"{value}"' if delimiter == "," else f"% {key + ':':<20}{value}"
        for key, value in facts.items()
    ]
    lines = [*head, "% " + line(titles), *(line(map(number, row)) for row in rows), ""]
    Path(path).write_bytes(ending.join(lines).encode())
