import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mno_ext as mno
from mno_ext.cli import main

# The shapes that the proposed command must give, or else the template with the roles below.
PUBLIC = {
    "neuraloperator/burgers_test_16.pt": {"u": (400, 16), "x": (272, 2), "y": (400, 272)},
    "neuraloperator/darcy_test_16.pt": {"u": (50, 256), "x": (256, 2), "y": (50, 256)},
    "deeponet_extrapolation/dr_train_ls_0.5_1e5.npz": {
        "u": (1000, 101),
        "x": (1000, 135, 2),
        "y": (1000, 135),
        "mask": (1000, 135),
    },
    "ckdmip/ckdmip_evaluation1_sw_fluxes_present_reduced.nc": {
        "alpha": (250, 1),
        "u": (250, 55 + 9 * 54),
        "x": (250, 55, 1),
        "y": (250, 55, 3),
    },
    "pina/holed_poisson.pt": {"alpha": (121, 2), "x": (121, 1352, 2), "y": (121, 1352)},
    "camlab_antiderivative/antiderivative_aligned_train.npz": {
        "u": (150, 100),
        "x": (100, 1),
        "y": (150, 100),
    },
    "magnet_hub/unit_test_data_ploss_at_450kWpm3.csv": {
        "alpha": (90, 17),
        "u": (90, 1024),
        "x": (1, 1),
        "y": (90, 1),
    },
}
BY_HAND = {
    "ckdmip": "--alpha mu0[task] --x pressure_hl[input,level] "
    "--u temperature_hl[input,level] mole_fraction_fl[input,channel=:9,layer] --y "
    + " ".join(f"flux_{name}_sw[input,task,level]" for name in ("up", "dn", "dn_direct")),
    "pina": "--alpha mu[sample,p] --x x[node,sample] y[node,sample] --y u[node,sample]",
    "magnet_hub": "--alpha freq temp material --u B_t_* --y ploss --labels material "
    "3C90 3C92 3C94 3C95 3E6 3F4 77 78 79 ML95S N27 N30 N49 N87 T37",
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, any_model_will_do):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return capsys.readouterr()

    return run


@pytest.mark.skipif(not os.environ.get("MNO_EXT_TEST_DATA"), reason="needs the public data")
@pytest.mark.parametrize("name", PUBLIC)
def test_public_files_train_through_the_proposed_command(run, name):
    path = shlex.quote(str(Path(os.environ["MNO_EXT_TEST_DATA"], name)))
    listing = run(f"inspect {path}").out
    if "camlab" in name:
        assert "--allow-pickle" in listing and "mno convert /" not in listing
        listing = run(f"inspect {path} --allow-pickle").out
    (command,) = [line.strip() for line in listing.splitlines() if line.startswith("  mno ")]
    if roles := BY_HAND.get(name.split("/")[0]):
        command, filled = re.subn("--alpha '<.*>'", roles, command)
        assert filled
    run(command.removeprefix("mno "))
    out = shlex.split(command)[-1]
    assert {key: v.shape for key, v in mno.load_data(out).arrays().items()} == PUBLIC[name]
    run(f"train {out} --out run --steps 2 --no-report --quiet")
    assert Path("run/model.safetensors").exists()


def test_convert_then_train_evaluate_and_predict_on_hdf5(run):
    field = np.random.default_rng(0).random((12, 5, 8))
    np.savez("runs.npz", field=field)
    assert "mno inspect runs.npz" in run("train runs.npz --out run", 1).err
    command = "convert runs.npz --u field[sample,0,x] --y field[sample,t,x] --out data.h5"
    assert "(12, 16)" in run(f"{command} --slice t=1: --stride x=2 --grid t=0:4 x=0:7").out
    data = mno.load_data("data.h5")
    assert np.array_equal(data.y, field[:, 1:, ::2].reshape(12, -1))
    assert data.x[[0, -1]].tolist() == [[1, 0], [4, 6]]
    assert "--overwrite" in run(command, 1).err
    run("train data.h5 --out run --steps 2 --no-report --quiet")
    assert json.loads(run("evaluate run data.h5 --json").out)["samples"] == 12
    run("predict run data.h5 --out y.npz")
    assert np.load("y.npz")["y"].shape == (12, 16)


def test_control_characters_in_names_do_not_reach_the_terminal(run):
    np.savez("a.npz", **{"\x1b[2Jfield": np.ones((6, 9)), "nu": np.arange(6)})
    listing = run("inspect a.npz").out
    assert "\x1b" not in listing and "field" in listing


@pytest.mark.parametrize(
    "text", ["\u00a0'$(touch HIT)'", "\x1b1\\'; touch HIT; '", "\n`touch HIT`!"]
)
def test_a_printed_command_can_be_pasted_into_a_shell(run, text):
    name = f"a{text}.npz"
    np.savez(name, **{f"nu [{text}]": np.arange(6.0), "sol": np.ones((6, 9))})
    listing = run(f"inspect {shlex.quote(name)}").out
    assert listing.replace("\n", "").isprintable()
    (command,) = [line for line in listing.splitlines() if line.startswith("  mno ")]
    script = 'mno() { printf "%s\\0" "$@"; };' + command
    words = os.fsdecode(subprocess.check_output(["bash", "-c", script])).split("\0")[:-1]
    assert not Path("HIT").exists() and words[1] == name
    run(shlex.join(words))
    assert mno.load_data(words[-1]).alpha[:, 0].tolist() == list(range(6))


def test_the_listing_shows_units_and_flaws(run):
    Path("a.csv").write_text("depth,p\n[m],[Pa]\n1,2\n3,inf\n4,\n")
    listing = run("inspect a.csv").out
    assert "1 to 4 [m]" in listing and "2 [Pa], 1 missing, 1 infinite" in listing


@pytest.mark.parametrize(
    "option", ["--stride x=0", "--grid x=0", "--fill nan", "--encoding no", "--out b.csv"]
)
def test_bad_options(run, option, capsys):
    with pytest.raises(SystemExit):
        run(f"convert a.npz --out b.npz {option}")
    assert f"argument {option.split()[0]}: " in capsys.readouterr().err
