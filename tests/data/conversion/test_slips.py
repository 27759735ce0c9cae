"""Totals, cut lines, misspelt labels and failed runs never pass for sound samples."""

from pathlib import Path

import numpy as np
import pytest

from mno_ext.data import load_data
from mno_ext.data.conversion import Request, convert, inspect

WIDE = {"alpha": ["a[sample]", "b[sample]"], "y": ["y_*[sample,x]"]}
TALL = {"group": ["run"], "alpha": ["a"], "x": ["x"], "y": ["y"]}
VALUES = np.random.default_rng(0).uniform(1, 2, (12, 6))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(lines, roles, end="\n", **options):
    Path("in.csv").write_text("\n".join(lines) + end)
    convert(["in.csv"], "out.npz", Request(**roles, **options), overwrite=True)
    return load_data("out.npz")


def line(name, values, form="{:.6f}"):
    return ",".join([name, *map(form.format, values)])


def wide(form="{:.6f}", values=VALUES):
    rows = [line(f"run{k}", row, form) for k, row in enumerate(values.tolist())]
    return ["name,a,b,y_0,y_1,y_2,y_3", *rows]


def tall(names, counts=(6,) * 12):
    runs = zip(names, VALUES, counts, strict=True)
    rows = [line(name, [v[0], j, v[j]]) for name, v, count in runs for j in range(count)]
    return ["run,a,x,y", *rows]


@pytest.mark.parametrize(
    "ending",
    [
        [line("Total", VALUES.sum(0))],
        [line("SUM:", VALUES.sum(0), "{:.1f}")],
        ["", line("Average", VALUES.mean(0)), line("Std", VALUES.std(0, ddof=1))],
        [line("Mean,,", VALUES.mean(0)[2:])],
        [line("Total,", VALUES.sum(0)[1:]).removeprefix("Total").replace(",,", ",Total,")],
        [line("Yhteensä", VALUES.sum(0))],
        [line("", VALUES.sum(0))],
    ],
)
def test_summaries_are_left_out(ending):
    with pytest.warns(UserWarning, match="left out line 1[45]"):
        data = converted(wide() + ending, WIDE)
    assert data.y.equal(converted(wide(), WIDE).y)


def test_a_doubtful_summary_is_named_and_labels_are_not():
    rows = wide()
    with pytest.raises(ValueError, match="'Subtotal' in line 6"):
        converted([*rows[:5], line("Subtotal", VALUES[:4].sum(0)), *rows[5:]], WIDE)
    with pytest.raises(ValueError, match="'Total' in line 14"):
        converted([*rows, line("Total", VALUES[:9].sum(0))], WIDE)
    for names in (["direct", "total"] * 6, ["min", "average", "max", *"abcdefghi"]):
        assert len(converted([rows[0], *map(line, names, VALUES)], WIDE)) == 12


@pytest.mark.parametrize("form", ["{:.6e}", "{:.6f}", "{!r}", "{:g}"])
@pytest.mark.parametrize("scale", [1, 1e-5])
def test_a_last_line_cut_anywhere_is_refused_or_nearly_right(form, scale):
    *rows, last = wide(form, scale * VALUES)
    whole = converted([*rows, last], WIDE, end="").y
    for length in range(1, len(last)):
        try:
            cut = converted([*rows, last[:length]], WIDE, end="").y
        except ValueError as error:
            assert "line 13" in str(error)
        else:
            assert np.allclose(cut, whole, rtol=1e-3, atol=0), last[:length]


def test_a_typed_table_needs_no_last_line_break():
    rows = ["a,b,y_0,y_1", *(f"{k},{k * k},1e-{k},{k}.5" for k in range(1, 7)), "7,3,0.2,9"]
    assert converted(rows, WIDE, end="").y[-1].tolist() == [0.2, 9]


@pytest.mark.parametrize("counts", [(6,) * 12, (6, 5, 4) * 4])
@pytest.mark.parametrize(
    ("stem", "slip"),
    [("run ", "Run 7"), ("run ", "run7"), ("run ", "rnu 7"), ("", "7.0"), ("run ", "run 8")],
)
def test_a_slip_in_a_group_label_is_named(stem, slip, counts):
    rows, row = tall([f"{stem}{k}" for k in range(12)], counts), sum(counts[:7]) + 3
    assert len(converted(rows, TALL)) == 12
    rows[row] = rows[row].replace(f"{stem}7,", f"{slip},", 1)
    with pytest.raises(ValueError, match=f"run is '{slip}' in row {row} .* where it is '{stem}7'"):
        converted(rows, TALL)


def test_a_slip_in_a_parameters_label_is_named():
    rows = tall(["steel", "wood"] * 6)
    rows[3] = rows[3].replace("steel", "Steel")
    with pytest.raises(ValueError, match="in row 3 "):
        converted(rows, TALL | {"group": [], "alpha": ["a", "run"]}, labels={"run": []})


def test_similar_labels_and_short_runs_are_samples():
    names = ["1.1", "1.10", "a", "A", *"bcdefghi"]
    assert len(converted(tall(names, (6, 6, 6, 1, 5, 1, *[6] * 6)), TALL)) == 12


def test_failed_runs_are_dropped_on_request_and_keep_their_numbers():
    rows = tall([f"r{k}" for k in range(12)])
    rows[14], rows[50] = (
        line("r2", [VALUES[2, 0], 1, np.inf]),
        line("r8", [VALUES[8, 0], 1, np.nan]),
    )
    with pytest.raises(ValueError, match="--bad-runs drop"):
        converted(rows, TALL)
    with pytest.warns(UserWarning, match=r"samples 2 \(run r2\) and 8 \(run r8\)"):
        data = converted(rows, TALL, bad_runs="drop")
    assert data.counted_samples().tolist() == [0, 1, 3, 4, 5, 6, 7, 9, 10, 11]

    nu, sol = VALUES[:, 0].copy(), VALUES.copy()
    nu[1] = sol[4] = np.nan
    np.savez("in.npz", nu=nu, sol=sol)
    assert "--bad-runs drop" in " ".join(inspect(["in.npz"]).notes)
    request = Request(alpha=["nu[sample]"], y=["sol[sample,x]"], bad_runs="drop")
    with pytest.warns(UserWarning, match="samples 1 and 4"):
        convert(["in.npz"], "b.npz", request)
    assert len(load_data("b.npz").counted_samples()) == 10
