"""A table's rows meet their runs by name, and never by an order that the names contradict."""

import shlex
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mno_ext as mno
from mno_ext.data.conversion import ReadOptions, Request, convert, inspect
from mno_ext.data.formats.source import Source

pytestmark = pytest.mark.usefixtures("mno_shell")
ORDER = [3, 0, 5, 1, 4, 2]
Z, R = (each.ravel() for each in np.meshgrid([0.2, 0.4, 0.6], [0.001, 0.002, 0.003]))


def reactor(cell="case_{:03}", path="case_{:03}.csv", order=ORDER):
    """A table of points for each run, in which T tells the run's T_in."""
    files = [Path(path.format(number)) for number in range(len(ORDER))]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        columns = {"z": Z, "r": R, "T": 320 + number + Z, "cA": number * R, "w": number * Z}
        pandas.DataFrame(columns).to_csv(file, index=False)
    rows = [(cell.format(number), 320.0 + number, 0.5**number) for number in order]
    pandas.DataFrame(rows, columns=["case", "T_in", "U"]).to_csv("params.csv", index=False)
    return [*files, "params.csv"]


def converted(files, alpha=("T_in", "U"), **options):
    request = Request(**{"alpha": alpha, "x": ["z", "r"], "y": ["T", "cA"]} | options)
    convert(files, "data.npz", request, overwrite=True)
    return mno.load_data("data.npz")


def assert_paired(data):
    assert len(data) == len(ORDER) and np.allclose(data.y[:, 0, 0] - Z[0], data.alpha[:, 0])


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("case_{:03}", "case_{:03}.csv"),
        ("C:\\runs\\case_{:03}.csv", "case_{:03}.csv"),
        ("{}", "case_{:03}.csv"),
        ("job{}", "job{}/fields.csv"),
    ],
)
def test_rows_find_their_files(cell, path):
    files = reactor(cell, path)
    assert_paired(converted(files, key="case"))
    assert_paired(converted(files, ["T_in[file]"], key="case", y=["T[point]", "cA"]))
    with pytest.raises(ValueError, match=r"not in the order of the files.*--key case"):
        converted(files)


def test_rows_in_the_order_of_the_files_need_no_key():
    assert_paired(converted(reactor(order=range(6))))


@pytest.mark.parametrize(
    ("order", "key", "message"),
    [
        (ORDER[1:], "case", "no row whose case is 'case_003'"),
        ([*ORDER, 1], "case", "several rows whose case is 'case_001'"),
        (ORDER, "name", "--key names name, but the tables have"),
    ],
)
def test_missing_and_repeated_keys_are_refused(order, key, message):
    with pytest.raises(ValueError, match=message):
        converted(reactor(order=order), key=key)
    assert not Path("data.npz").exists()


def test_a_row_without_a_run_is_named():
    with pytest.warns(UserWarning, match=r"1 row.* left out: 'case_009'"):
        assert_paired(converted(reactor(order=[9, *ORDER]), key="case"))


def test_two_files_may_not_be_one_run():
    files = reactor()
    Path("again").mkdir()
    Path("again/case_001.csv").write_bytes(files[1].read_bytes())
    Path("table").mkdir()
    table = Path("params.csv").rename("table/params.csv")
    with pytest.raises(ValueError, match="are both the run 'case_001'"):
        converted([*files[:-1], "again/case_001.csv", table], key="case")


def test_the_proposal_joins_by_name_and_the_model_reads_either_file(mno_shell, any_model_will_do):
    files = reactor()
    (command,) = inspect(files).commands
    assert "--alpha T_in U --x z r --y T cA w --key case" in command
    mno_shell(command.removeprefix("mno "))
    assert_paired(mno.load_data("data-mno.npz"))
    mno_shell.train("data-mno.npz", steps=2, more="--model separable")
    assert mno_shell.error(shlex.join(map(str, files))) == mno_shell.error("data-mno.npz")
    assert set(mno_shell.table("case_004.csv params.csv")["T_in"]) == {324}
    assert mno_shell.table("params.csv")["T_in"].unique().tolist() == [320 + k for k in ORDER]


def test_a_tall_table_joins_another_by_the_column_that_they_share():
    *files, table = reactor()
    runs = [pandas.read_csv(file).assign(case=file.stem) for file in files]
    pandas.concat(runs).to_csv("all.csv", index=False)
    assert_paired(converted(["all.csv", table], key="case"))
    assert_paired(converted(["all.csv", table], key="case", group=["case"]))


@pytest.mark.filterwarnings("ignore:.*with no run")
def test_wide_tables_join_by_name_and_not_against_it():
    reactor()
    results = pandas.DataFrame({"case": [f"case_{k:03}" for k in range(6)], "peak": np.r_[0:6.0]})
    results.to_csv("results.csv", index=False)
    files, options = ["params.csv", "results.csv"], {"x": [], "y": ["peak"]}
    data = converted(files, key="case", **options)
    assert np.array_equal(data.alpha[:, 0] - 320, data.y[:, 0])
    assert "--key case" in inspect(files).commands[0]
    with pytest.raises(ValueError, match=r"not in the order of case of.*--key case"):
        converted(files, **options)
    results.iloc[[0, 1, 2, 3, 4, 4]].to_csv("results.csv", index=False)
    with pytest.raises(ValueError, match=r"results.csv has several rows whose case is 'case_004'"):
        converted(files, key="case", **options)


def test_two_tables_with_numbers_for_titles_are_paired_row_by_row(mno_shell):
    rng = np.random.default_rng(0)
    tables = {"parameters.csv": rng.random((30, 2)), "outputs.csv": rng.random((30, 40))}
    for name, values in tables.items():
        pandas.DataFrame(values).to_csv(name, index=False)
    mno_shell(inspect(list(tables), ReadOptions(header=1)).commands[0].removeprefix("mno "))
    data = mno.load_data("data-mno.npz")
    assert np.array_equal(data.alpha, tables["parameters.csv"])
    assert np.array_equal(data.y, tables["outputs.csv"])


def test_many_files_are_parsed_once_and_show_a_progress_bar(mno_shell, monkeypatch):
    files, parsed, loadtxt = reactor(), [], np.loadtxt
    monkeypatch.setattr(np, "loadtxt", lambda *a, **k: parsed.append(1) or loadtxt(*a, **k))
    monkeypatch.setattr("mno_ext.cli.conversion._MANY_FILES", 5)
    options = ["--key", "case", "--alpha", "U", "--x", "z", "r", "--y", "T", "--out", "data.npz"]
    assert mno.cli.main(["convert", *map(str, files), *options]) == 0
    assert len(parsed) == len(ORDER) and "Converting: 100%" in mno_shell.capsys.readouterr().err


_CELLS = st.integers(-(2**62), 2**62) | st.integers(-9, 9) | st.floats() | st.just("")


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.floats(-9, 9), st.integers(0, 9) | _CELLS), min_size=3, max_size=7),
    st.sampled_from([",", "\t", " ", ";"]),
    st.sampled_from(["a|b\n", "# a|b\n", "a|b\n[m]|[K]\n", ""]),
)
def test_the_quick_way_through_a_table_gives_what_the_careful_one_does(rows, delimiter, header):
    text = header + "".join(f"{a}|{b}\n" for a, b in rows)
    Path("t.csv").write_text(text.replace("|", delimiter))

    def read():
        try:
            arrays = Source("t.csv").arrays.items()
        except ValueError as error:
            return str(error)
        return {k: (v.unit, v.dtype, v.problem or repr(v.read().tolist())) for k, v in arrays}

    quickly = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mno_ext.data.formats.tables.read_plain", lambda *_: None)
        assert quickly == read()


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("runs/job{}/fields.csv", "job{}/fields.csv"),
        ("job{}\\fields", "job{}/fields.csv"),
        ("case_{}.CSV", "case_{}.csv"),
        ("job{}", "job{}/post/last/fields.csv"),
    ],
)
def test_a_path_or_a_higher_folder_names_a_run(cell, path):
    files = reactor(cell, path)
    assert_paired(converted(files, key="case"))
    with pytest.warns(UserWarning, match="5 row"):
        alone = converted([files[2], files[-1]], key="case", y=["T[point]"])
    assert alone.alpha[0, 0] == 322


def with_columns(**columns):
    table = pandas.read_csv("params.csv")
    pandas.DataFrame(columns).join(table.drop(columns=[*columns], errors="ignore")).to_csv(
        "params.csv", index=False
    )


@pytest.mark.parametrize(
    "cells",
    [
        [number + 1 for number in ORDER],
        [f"DP {number}" for number in ORDER],
        [f"case_{number:03}" for number in [0, *ORDER[1:]]],
    ],
)
def test_shuffled_rows_are_noticed_however_they_are_numbered(cells):
    files = reactor()
    with_columns(case=cells)
    with pytest.raises(ValueError, match="not in the order of the files"):
        converted(files)


def test_rows_that_count_from_one_need_no_key():
    files = reactor(order=range(6))
    with_columns(case=range(1, 7), fins=[*ORDER[:-1], 6])
    assert_paired(converted(files, ["T_in", "fins"]))


def test_a_short_table_is_not_one_long_parameter():
    with pytest.raises(ValueError, match="5 rows for 6 files"):
        converted(reactor(order=range(5)))


def test_a_column_that_counts_rows_is_neither_key_nor_parameter():
    files = reactor()
    with_columns(**{"": range(6), "id": range(6), "wall_time": np.linspace(3, 4, 6)})
    (command,) = inspect(files).commands
    assert "--alpha T_in U --x" in command and "--key case" in command
    with_columns(case=ORDER)
    found = inspect(files)
    assert not found.commands and "they disagree" in " ".join(found.notes)


@pytest.mark.parametrize(
    "name", ["Skin_Friction_Coefficient", "eddy_diffusivity", "inlet_velocity"]
)
def test_a_field_that_could_be_given_or_found_gets_no_role(name):
    files = reactor()
    for file in files[:-1]:
        pandas.read_csv(file).rename(columns={"w": name}).to_csv(file, index=False)
    assert not inspect(files).commands


def test_steps_of_a_run_are_told_the_number_that_they_have():
    files = [*reactor(path="case_{:03}_0.csv")[:-1], *reactor(path="case_{:03}_1.csv")]
    with pytest.raises(ValueError, match="such as filename@number"):
        converted(files, key="case")
    found = inspect(files)
    assert not found.commands and "filename@number" in " ".join(found.notes)
