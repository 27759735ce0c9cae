"""A table as a spreadsheet saves it equals the clean one, or gets a message with the cause."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data.formats.arrays import ReadOptions
from mno_ext.data.formats.source import Source


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(text, saved_as="utf-8", **options):
        path.write_bytes(text.encode(saved_as))
        arrays = Source(path, ReadOptions(**options)).arrays
        return {name: array.problem or array.read().tolist() for name, array in arrays.items()}

    return read


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(
    values=st.lists(st.lists(st.floats(-1e20, 1e20), min_size=3, max_size=3), max_size=3),
    marks=st.sampled_from([",.", ";,", ";.", "\t,", "\t.", ",,"]),
    title=st.sampled_from([[], ["Results, März; 2024"], ["Run", "42"], ["sep=;"]]),
    units=st.booleans(),
    blank=st.sampled_from([None, "empty", "padded"]),
    margins=st.sampled_from([(0, 0), (1, 0), (0, 2)]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_dialect(read, values, marks, title, units, blank, margins, ending, encoding):
    (delimiter, decimal), values = marks, [[0.25, 1.5, -3.0], *values, [1e-7, 2.0, 1234.5]]
    rows = [(title + [""] * 3)[:3]] * bool(title) + [["nu", "x", "p [Pa]"]]
    rows += [["m2/s", "m", "Pa"]] * units
    rows += [[repr(value).replace(".", decimal) for value in row] for row in values]
    rows = [[""] * margins[0] + row + [""] * margins[1] for row in rows]
    lines = [delimiter.join(f'"{c}"' if delimiter in c else c for c in row) for row in rows]
    for position in (len(lines), -2, 1) if blank else ():
        lines.insert(position, delimiter * (len(rows[0]) - 1) * (blank == "padded"))
    expected = dict(zip(["nu", "x", "p [Pa]"], np.transpose(values).tolist(), strict=True))
    assert read(ending.join(lines) + ending, encoding) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# x  p\n  0.5   1\n  1.5   2\n", {"x": [0.5, 1.5], "p": [1, 2]}),
        ("# nu = 0.1\n1.5 2\n3 4\n", {"table": [[1.5, 2], [3, 4]]}),
        ('x;"p\n(Pa)"\n1;2\n3;4\n', {"x": [1, 3], "p\n(Pa)": [2, 4]}),
        ("1,5;2\n3;4,5\n", {"table": [[1.5, 2], [3, 4.5]]}),
        ("a;b\n1.234,5;1\n2.000;0,5\n", {"a": [1234.5, 2000], "b": [1, 0.5]}),
        ("u_10,u_2\n1.5,2\n", {"u_*": [[2, 1.5]], "u_*@header": [2, 10]}),
        ("Title\nnu;-0,5;0,5\n1;2;3\n", {"nu": [1], "*": [[2, 3]], "*@header": [-0.5, 0.5]}),
        (",0,1\n7,2.5,3\n8,4,5\n", {"column0": [7, 8], "*": [[2.5, 3], [4, 5]]}),
        ("a,b\n1,#DIV/0!\n2,3\n", {"a": [1, 2], "b": "holds text, such as '#DIV/0!' in line 2"}),
        ("x p\n0.5D+01 1.0d-02\n-2.5D+00 3\n", {"x": [5, -2.5], "p": [0.01, 3]}),
        ("a,b\n<0.1,5%\n2,3\n", {"a": "holds text, such as '<0.1' in line 2"}),
        ("a,b\n1/s,10^3 Pa\n2,3\n", {"a": [2], "b": [3]}),
        ("a,a\n1,2\n", {"a": "is the name of several columns"}),
    ],
)
def test_layouts(read, text, expected):
    assert expected.items() <= read(text).items()


@pytest.mark.parametrize(
    ("text", "message", "remedy", "expected"),
    [
        ("a;b\n1,234;2\n", r"1\.234 \(pass --decimal ,\) or 1234", {"decimal": ","}, [1.234]),
        ("1,5\n2,5\n", "two columns of integers .* or one", {"delimiter": ";"}, [[1.5], [2.5]]),
        ("0,1,2,3\n5,1,4,2\n", r"--header 1\) or be values", {"header": 1}, [5]),
        ("a;b\n1.234;2\n980;3\n", r"1234 \(pass --decimal ,", {"decimal": ","}, [1234, 980]),
        ("0,1,2\n1.5,0.5,2\n", r"--header 1\) or be values", {"header": 1}, [1.5]),
        ("0,2,4,6,8,10,12,14,16,18\n1,2,4,8,9,11,20,21,30,50\n", "--header 1", {"header": 1}, [1]),
        ("a;b\n0,5;0.5\n", "mixes decimal points", {"decimal": ","}, [0.5]),
    ],
)
def test_two_readings_are_both_named(read, text, message, remedy, expected):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert next(iter(read(text, **remedy).values())) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table of numbers"),
        ("a b y\n1 2 nan\n2   4\n3 4 5\n", "2 cells in line 3 for 3 names"),
        ("Run number  x  y\n1 2 3\n2 3 4\n", "3 cells in line 2 for 4 names"),
        ("a,b\n0,5,1,5\n", "more cells in line 2 than names in line 1"),
        ("a,b\n" + "1,2\n" * 300 + "1,2,3\n", "Expected 2 fields in line 302"),
    ],
)
def test_bad_tables(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("row", "units"),
    [
        ("m2/s,°C,kg/(m s)", ["m2/s", "°C", "kg/(m s)"]),
        ("[furlong],(-),[kg/(m s)]", ["furlong", None, "kg/(m s)"]),
        ("mm,,%", ["mm", None, "%"]),
        ("m,Pa,NTU", ["m", "Pa", "NTU"]),
        ("Length,Pressure,Heat flux\nm,kPa,W m-2", ["m", "kPa", "W m-2"]),
        ("Length,Pressure,Heat flux", [None] * 3),
        ("measured on Monday,,", [None] * 3),
        ("m,Pa", [None] * 3),
        ("NA,NA,NA", [None] * 3),
    ],
)
def test_a_row_of_units(tmp_path, row, units):
    (tmp_path / "a.csv").write_text(f"a,b,c\n{row}\n1.5,2,3\n4,5,6\n", "utf-8")
    arrays = Source(tmp_path / "a.csv").arrays
    assert [array.unit for array in arrays.values()] == units
    assert arrays["a"].read().tolist() == [1.5, 4]


def test_another_encoding_is_named(read):
    with pytest.raises(ValueError, match=r"not utf-8 text.*--encoding"):
        read("°C;p\n1;2\n", "cp1252")
    assert read("°C;p\n1;2\n", "cp1252", encoding="cp1252") == {"°C": [1], "p": [2]}
    assert read("°C\tp\r\n1,5\t2\r\n", "utf-16", encoding="utf-16") == {"°C": [1.5], "p": [2]}


def test_thousands_are_read_when_the_decimal_mark_is_stated(read):
    text = "a;b\n0,5;1.234\n1;2\n"
    assert read(text)["b"].endswith("in line 2; if '.' marks thousands, pass --decimal ,")
    assert read(text, decimal=",")["b"] == [1234, 2]
