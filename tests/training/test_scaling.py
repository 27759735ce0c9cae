import numpy as np
import pytest
import torch

from mno_ext import load, save
from mno_ext.data import Dataset, dataset
from mno_ext.training.defaults import new_model
from mno_ext.training.scaling import fit_scaling
from mno_ext.training.structure import resolved_harmonics


def scaling_of(**arrays):
    data = Dataset(**arrays)
    return fit_scaling(data, torch.arange(len(data)))


@pytest.mark.parametrize(("offset", "size"), [(0, 1), (1e9, 1), (0, 1e-200), (0, 1e200)])
def test_moments_at_any_magnitude_and_in_pieces(offset, size, monkeypatch):
    monkeypatch.setattr(dataset, "CHUNK_VALUES", 50)
    rng = np.random.default_rng(0)
    y, mask = rng.normal(size=(31, 6, 2)) * [1, 30], rng.random((31, 6)) < 0.7
    padded = np.where(mask[..., None], offset + size * y, np.nan)
    mask[:, 0], padded[:, 0] = True, offset + size * y[:, 0]
    found = scaling_of(alpha=np.arange(31), x=offset + size * np.arange(6), y=padded, mask=mask)
    np.testing.assert_allclose((found.y.shift - offset) / size, y[mask].mean(0), atol=1e-6)
    np.testing.assert_allclose(found.y.scale / size, y[mask].std(0), rtol=1e-6)
    ends = found.x.standardize(torch.stack([found.x.low, found.x.high]))
    np.testing.assert_allclose(ends, [[-1], [1]])


def test_parameters_are_scaled_one_by_one_and_a_function_as_a_whole():
    rng = np.random.default_rng(0)
    alpha = rng.normal(size=(200, 12)) * np.logspace(-6, 5, 12)
    u = rng.normal(size=(200, 1)) * np.sin(np.linspace(0, np.pi, 20))  # both ends are "zero"
    found = scaling_of(alpha=alpha, u=u, x=[0.0], y=np.ones((200, 1)))
    np.testing.assert_allclose(found.alpha.scale, alpha.std(0))
    np.testing.assert_allclose(found.u.scale, np.sqrt(u.var(0).mean()))


def grid(*sizes):
    return np.stack(np.meshgrid(*map(np.arange, sizes)), -1).reshape(-1, len(sizes))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (grid(17), [2]),
        (grid(64, 3), [8, 0]),
        (grid(33, 1), [4, 0]),
        (grid(1), [0]),
        (np.append(np.arange(39), 300), [0]),
        (np.geomspace(1, 1e6, 40), [5]),  # even on the logarithmic scale that the trunk sees
        (np.random.default_rng(0).random((200, 2)), [1, 1]),
    ],
)
def test_fourier_features_stay_below_what_the_points_resolve(x, expected):
    assert resolved_harmonics(Dataset(alpha=[0, 1], x=x), torch.arange(2)) == expected


def test_a_coarse_axis_gets_fewer_features_than_a_fine_one(tmp_path):
    model = new_model("separable", Dataset(alpha=[0, 1], x=grid(33, 9)), torch.arange(2), {})
    save(model, tmp_path / "model.safetensors")
    assert (2 * load(tmp_path / "model.safetensors").frequencies.amax(0)).tolist() == [4, 1]
