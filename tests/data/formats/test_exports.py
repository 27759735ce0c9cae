"""Workbooks and Parquet files equal the same table in CSV, and COMSOL's titles are taken apart."""

import importlib.util
import itertools

import numpy as np
import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layout_cases import save_comsol
from mno_ext.data.formats.arrays import ReadOptions
from mno_ext.data.formats.source import Source

SEEDED = {"derandomize": True, "deadline": None, "database": None}
WRITERS = {"a.xlsx": "to_excel", "a.parquet": "to_parquet"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


def read(path, **options):
    return {
        name: (
            array.problem,
            array.unit,
            array.entries,
            array.read() if array.dtype != object else 0,
        )
        for name, array in Source(path, ReadOptions(**options)).arrays.items()
    }


def cells(values):
    return st.lists(values, min_size=4, max_size=4)


# A workbook holds 15 digits.
NUMBERS = st.floats(-1e12, 1e12).map(lambda value: float(f"{value:.14e}"))
COLUMNS = st.one_of(
    cells(NUMBERS),
    cells(st.integers(-999, 999)),
    cells(st.sampled_from([0.25, -7.0, None])).filter(any),
    cells(st.sampled_from(["steel", "Ti, grade 5", "None", 'a "b"', "Ü 1"])),
)
TITLES = st.sampled_from(["T [K]", "u_0", "u_1", "u_10", "k, mean", "run"])


@pytest.mark.filterwarnings("ignore:.*a summary")
@pytest.mark.parametrize("name", WRITERS)
@settings(**SEEDED, max_examples=20)
@given(st.dictionaries(TITLES, COLUMNS, min_size=1, max_size=4), st.booleans())
def test_any_table_equals_its_csv(folder, name, columns, names_runs):
    table = pandas.DataFrame({"nu": [0.5, 1e-7, 3, 40], **columns})
    table.to_csv(folder / "a.csv", index=False)
    getattr(table, WRITERS[name])(folder / name, index=False)
    is_plain = "run" in table and table["run"].dtype.kind != "f"
    texts = frozenset(["run"] * (names_runs and is_plain))
    np.testing.assert_equal(read(folder / name, texts=texts), read(folder / "a.csv", texts=texts))


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_a_sheet_with_a_title_units_and_a_total(folder):
    rows = [[], [None, "Results"], [], [None, "run", "k", "T"], [None, None, "W/m", "K"]]
    rows += [[None, f"r{k}", k, k + 0.5] for k in range(1, 6)] + [[None, "Total", 15, 17.5]]
    save_workbook(folder / "b.xlsx", runs=rows)
    for options in ({}, {"header": 4}):
        with pytest.warns(UserWarning, match=r"b\.xlsx: left out line 11"):
            found = read(folder / "b.xlsx", **options)
        np.testing.assert_equal(found["T"], (None, "K", None, np.arange(1, 6) + 0.5))


def test_several_sheets(folder):
    save_workbook(folder / "c.xlsx", train=[["k"], [1.5]], test=[["k"], [2.5]])
    with pytest.raises(ValueError, match="'train', 'test'; choose one with --sheet"):
        read(folder / "c.xlsx")
    with pytest.raises(ValueError, match="has no sheet 'Test', only"):
        read(folder / "c.xlsx", sheet="Test")
    assert read(folder / "c.xlsx", sheet="test")["k"][-1].tolist() == [2.5]


def test_the_types_that_only_parquet_has(folder):
    table = pandas.DataFrame(
        {
            "n": pandas.array([1, None], "Int64"),
            "kind": pandas.Categorical(["b", "a"]),
            "field": [[1.0, 2.0], [3.0, 4.0]],
            "ragged": [[1.0], [2.0, 3.0]],
        },
        index=pandas.Index(["r1", "r2"], name="run"),
    )
    table.to_parquet(folder / "b.parquet")
    found = read(folder / "b.parquet")
    expected = {
        "run": ["r1", "r2"],
        "n": [1, np.nan],
        "kind": ["b", "a"],
        "field": [[1, 2], [3, 4]],
    }
    np.testing.assert_equal({name: found[name][-1].tolist() for name in expected}, expected)
    assert found["ragged"][0] == "holds lists of unequal length"


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_and_a_missing_extra(folder, name, monkeypatch):
    getattr(pandas.DataFrame({"k": [1.5]}), WRITERS[name])(path := folder / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged or cut off"):
        read(path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'mno-ext\[tables\]'"):
        read(path)


@pytest.mark.parametrize("name", WRITERS)
def test_convert_and_predict_read_them(mno_shell, any_model_will_do, name):
    k = np.linspace(1, 2, 17)
    table = pandas.DataFrame({"nu": k, **{f"y_{j}": k * j + 1 for j in range(5)}})
    table.to_csv("a.csv", index=False)
    getattr(table, WRITERS[name])(name, index=False)
    assert "wide table" in mno_shell(f"inspect {name}")
    mno_shell(f"convert {name} --alpha nu --y 'y_*[sample,x]' --out a.npz")
    mno_shell.train("a.npz", steps=2)
    pandas.testing.assert_frame_equal(mno_shell.table(name), mno_shell.table("a.csv"))


EXPRESSIONS = ["u", "T (K)", "solid.mises (N/m^2)", "d(u,x) (1/s)", "1e6*a + b (kg/(m*s))"]


@settings(**SEEDED, max_examples=40)
@given(
    expressions=st.lists(st.sampled_from(EXPRESSIONS), min_size=1, max_size=3, unique=True),
    times=st.lists(st.sampled_from([0, 1e-5, 0.25, 3e7]), max_size=3, unique=True),
    swept=st.lists(st.sampled_from([-2, 0.5, 1e9]), min_size=1, max_size=3, unique=True),
    is_labelled=st.booleans(),
    marks=st.sampled_from(["  ", " ,", ",,", ",;", ";,", "\t,", "|,"]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_any_comsol_export(folder, expressions, times, swept, is_labelled, marks, ending):
    shape = (3, len(swept), len(times) or 1, len(expressions))
    values, columns = np.random.default_rng(0).normal(size=shape), {}
    for n, (s, step, e) in enumerate(itertools.product(*map(range, shape[1:]))):
        items = [f"t={times[step]:G}" + " s" * is_labelled] if times else []
        items += [f"k={swept[s]:G}" + " W/(m*K)" * is_labelled, "n=1"]
        setting = f"{n // shape[3] + 1}: " * is_labelled + f"{marks[1].strip() or ','} ".join(items)
        columns[f"{expressions[e]} @ {setting}"] = values[:, s, step, e]
    nodes = {"r": [0, 1, 2], "z": [5, 4, 0.5]}
    save_comsol(folder / "a.txt", nodes, columns, marks[0], "µm", ending)
    found = read(folder / "a.txt")
    np.testing.assert_equal(found["z"], (None, "µm", None, nodes["z"]))
    np.testing.assert_equal(found["k"], (None, "W/(m*K)" if is_labelled else None, None, swept))
    assert not times or found["t"][-1].tolist() == times
    for e, name in enumerate(expressions):
        np.testing.assert_array_equal(found[name][-1].ravel(), values[..., e].ravel())


def test_long_comsol_titles_without_parameters(folder):
    titles = ["comp1.solid.misesGp (N/m^2)", "comp1.solid.displacement_rms", "T (K)"]
    save_comsol(folder / "b.txt", {"x": [0, 1]}, dict.fromkeys(titles, (2, 3)))
    assert list(read(folder / "b.txt"))[:4] == ["x", *titles]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[:-1], "declares 3 nodes, but has 2 rows"),
        (lambda lines: lines[:9], "without values"),
        (lambda lines: [*lines[:8], "% Coordinates\n", "1\n", "% Data\n"], "as a spreadsheet"),
        (lambda lines: [*lines[:8], "% x\n", *lines[9:]], "do not fit COMSOL's titles"),
    ],
)
def test_bad_comsol_exports(folder, change, message):
    save_comsol(path := folder / "c.txt", {"x": [0, 1, 2]}, {"T @ t=0": [3, 4, 5]})
    path.write_text("".join(change(path.read_text("utf-8").splitlines(True))), "utf-8")
    with pytest.raises(ValueError, match=message):
        read(path)
