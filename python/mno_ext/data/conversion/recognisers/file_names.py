"""The parameters that only the files' names give, as in speed0.20.csv and speed0.25.csv."""

import re
from collections.abc import Sequence

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME, natural, words_and_numbers
from mno_ext.data.conversion.recognisers.contents import COUNTERS, Contents, Doubt, Reading, spec
from mno_ext.data.conversion.recognisers.names import ID, kind

# A whole number after one of these is never a parameter.
_SERIAL = ("chunk", "config", "design", "dp", "exp", "file", "job", "test", "trial", "variant")
_STEPS = ("frame", "iter", "snapshot", "step", "timestep")
_TABLE = "Where a table holds the runs' parameters, add it to the files and pair it up with --key."

Values = np.ndarray  # one for each file


def add_parameters(
    reading: Reading, contents: Contents, stated: Sequence[Values] = (), complete: bool = False
) -> Reading:
    """Adds to alpha each number in the names that neither counts the files nor repeats `stated`.

    If the layout is `complete`, its files declare all their inputs, and a number is added only if
    it tells apart files that state the same. Otherwise something must tell every two files apart.
    """
    differing = _differing(contents)
    # Where the words differ too, a number stays unexplained unless the files themselves state it.
    reading.structure = [*reading.structure] + [
        name
        for name in filter(_is_in_name, contents.entries)
        if differing or _repeats(np.nan_to_num(_values(name, contents)), stated, True)
    ]
    found: list[Values] = []
    for texts, values in differing:
        name = _name_for(values, contents)
        if _is_serial(name, values) or _repeats(values, stated, complete):
            continue
        if name is None or _may_be_decimals(texts):
            raise Doubt(
                f"{texts[0]} and {texts[-1]} in the files' names could be read in several ways. "
                "Write each number after a word and in full, as in speed0.25."
            )
        if (_values(name, contents) < 0).all() and (values >= 0).all():
            raise Doubt(
                f"The hyphen in the files' names may be a minus sign, as it is for {name}. If it "
                "is none, write an underscore in its place."
            )
        reading.specs.append(spec("alpha", name))
        found.append(values)
        if _is_dense(values):
            reading.notes.append(f"{name} is taken for a parameter. {_TABLE}")
    files = len(contents.sources)
    if not complete and files > 1 and _kinds([*stated, *found]) < files:
        raise Doubt(f"Neither the files nor their names say how all the runs differ. {_TABLE}")
    return reading


def _is_in_name(name: str) -> bool:
    return name.startswith(FILENAME)


def _differing(contents: Contents) -> list[tuple[list[str], Values]]:
    """Each number that differs, as written and by value. None if the words differ too."""
    names = [f"{source.path.parent.name}/{source.path.stem}" for source in contents.sources]
    pieces, values = list(map(words_and_numbers, names)), list(map(natural, names))
    if len({tuple(word.removesuffix("-") for word in each[::2]) for each in pieces}) > 1:
        return []
    columns = []
    for k in range(1, len(pieces[0]), 2):
        hyphens = np.array([each[k - 1].endswith("-") for each in pieces])
        signs = np.where(hyphens & ~hyphens.all(), -1, 1)  # as in aoa-5 beside aoa5
        is_tail = k > 1 and pieces[0][k - 1] == "_"
        texts = ["".join(each[k - 2 * is_tail : k + 1]) for each in pieces]
        columns.append((texts, signs * [float(each[k]) for each in values]))
    return [column for column in columns if np.ptp(column[1]) > 0]


def _values(name: str, contents: Contents) -> Values:
    arrays = [held.get(name) for held in contents.catalog.arrays.values()]
    return np.array([each.read() if each and not each.problem else np.nan for each in arrays])


def _name_for(values: Values, contents: Contents) -> str | None:
    names = filter(_is_in_name, contents.first)
    return next((n for n in names if (abs(_values(n, contents)) == abs(values)).all()), None)


def _may_be_decimals(texts: Sequence[str]) -> bool:
    """As in 0_25; and among 1 and 10, 05 may be 0.5."""
    is_uneven = len(set(map(len, texts))) > 1
    return any(re.fullmatch(r"\d+_\d+" + r"|-?0\d+" * is_uneven, text) for text in texts)


def _is_dense(values: Values) -> bool:
    distinct = np.unique(values)
    is_whole = (distinct == distinct.round()).all()
    return bool(is_whole and distinct[0] >= 0 and np.ptp(distinct) < 1.5 * len(distinct))


def _is_serial(name: str | None, values: Values) -> bool:
    word = (name or "").removeprefix(FILENAME).lower()
    if kind(word) == ID or word in _SERIAL:
        return bool((values == values.round()).all())
    return _is_dense(values) and (not word or word in (*COUNTERS, *_STEPS))


def _kinds(columns: Sequence[Values]) -> int:
    return len(set(zip(*(column.tolist() for column in columns), strict=True))) or 1


def _repeats(values: Values, stated: Sequence[Values], complete: bool) -> bool:
    """The same parameter, perhaps in another unit or rounded; or the number of its step."""
    if (complete or _is_dense(values)) and _kinds([*stated, values]) == _kinds(stated):
        return True
    if not values.any():
        return False
    scaled = [abs(each) / abs(each).max() for each in (values, *stated) if each.any()]
    return any(np.allclose(scaled[0], other, rtol=5e-3, atol=0) for other in scaled[1:])
