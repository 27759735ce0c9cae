"""The main job on public data: Burgers' equation, from the neuraloperator project."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from mno_ext.cli import main


@pytest.mark.skipif("MNO_EXT_TEST_DATA" not in os.environ, reason="needs MNO_EXT_TEST_DATA")
def test_thirty_seconds_with_defaults_reach_one_percent(tmp_path, monkeypatch, capsys):
    folder = Path(os.environ["MNO_EXT_TEST_DATA"]).resolve() / "neuraloperator"
    monkeypatch.chdir(tmp_path)
    grid = np.meshgrid(0.06 * np.arange(17), np.arange(16) / 16, indexing="ij")
    for part in ("train", "test"):
        fields = torch.load(folder / f"burgers_{part}_16.pt", weights_only=True)
        np.savez(part, u=fields["x"], x=np.stack(grid, -1).reshape(-1, 2), y=fields["y"].flatten(1))
    assert main(["train", "train.npz", "--out", "run", "--seconds", "30"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "run", "test.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["relative_l2"]["mean"] <= 0.01
