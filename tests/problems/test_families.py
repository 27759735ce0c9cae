"""The built-in families follow the benchmark's protocol."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mno_ext.problems import FAMILIES, PDE_FAMILIES, generate, sample

# The name of a family, and the range of its alpha in and out of distribution.
BOXES = {
    "conservation": [
        ([0.9, 0.9, 0.9, 0.09], [1.1, 1.1, 1.1, 0.11]),
        ([0.8, 0.8, 0.8, 0.08], [1.2, 1.2, 1.2, 0.12]),
    ],
    "reaction-advection": [
        ([0.009, 0.9, 0.9, 1, 1], [0.011, 1.1, 1.1, 3, 3]),
        ([0.008, 0.8, 0.8, 1, 1], [0.012, 1.2, 1.2, 3, 3]),
    ],
    "klein-gordon": [([0.9] * 3, [1.1] * 3), ([0.8] * 3, [1.2] * 3)],
}


@pytest.mark.parametrize("name", PDE_FAMILIES)
def test_grid_and_initial_condition(name):
    data = generate(name, tasks=2, inputs=3, seed=0)
    assert (data.y.shape, data.y.dtype, data.u_shape) == ((2, 3, 8192), torch.float32, (128,))
    points = [[2 * n / 63, (i + 0.5) / 64] for n in range(64) for i in range(128)]
    assert_close(data.x, torch.tensor(points))
    assert (data.u.amin(-1) == 0).all() and (data.u.amax(-1) == 1).all()
    waves = torch.fft.rfft(data.u.double()).abs()[..., 1:] > 1e-4
    assert (waves.sum(-1) == 2).all() and not waves[..., 4:].any()
    assert_close(data.y[..., :128], data.u)


@pytest.mark.parametrize("name", BOXES)
def test_parameter_ranges(name):
    boxes = FAMILIES[name].alpha, FAMILIES[name].ood_alpha
    for box, (low, high) in zip(boxes, BOXES[name], strict=True):
        assert [*box.low, *box.high] == pytest.approx(low + high)


@pytest.mark.parametrize(("ood", "scale"), [(False, 1.0), (True, 0.5)])
@pytest.mark.parametrize(
    ("name", "size", "top"), [("variable-diffusion", 129, 0.01), ("variable-wave", 64, 1)]
)
def test_profiles_match_their_definition(name, size, top, ood, scale):
    family = FAMILIES[name]
    distribution = family.ood_alpha if ood else family.alpha
    found = distribution.draw(np.random.default_rng(0), 4000)(family.alpha_sensors).numpy() / top
    np.testing.assert_allclose([found.min(1), found.max(1) - 1], 0, atol=1e-12)
    np.testing.assert_allclose(found[:, 0], found[:, -1], atol=1e-12)

    z = np.linspace(0, 2, size)
    kernel = np.exp(-(((z[:, None] - z) / scale) ** 2) / 2)
    paths = np.random.default_rng(1).multivariate_normal(0 * z, kernel, 4000, method="eigh")
    paths -= (paths[:, -1:] - paths[:, :1]) * z / 2
    paths = (paths - paths.min(1, keepdims=True)) / np.ptp(paths, axis=1, keepdims=True)
    np.testing.assert_allclose(np.cov(found.T), np.cov(paths.T), atol=0.012)
    assert np.diff(found, 2).std() == pytest.approx(np.diff(paths, 2).std(), rel=0.05)


@pytest.mark.parametrize("name", FAMILIES)
def test_generate_is_the_sampler_and_is_seeded(name):
    tasks, wider = (1, False) if FAMILIES[name].alpha is None else (2, True)
    data = generate(name, tasks=tasks, inputs=2, seed=4, out_of_distribution=wider)
    again = sample(FAMILIES[name], n_alpha=tasks, n_u=2, seed=4, out_of_distribution=wider)
    assert_close(data.arrays(), again.arrays(), atol=0, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_points_per_pair_agree_with_solving_each_pair_alone(name):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    alpha = family.alpha and family.alpha.draw(rng, 2)[torch.tensor([0, 0, 1])]
    u = family.u.draw(rng, 3)
    x = family.domain.draw(rng, 3 * 3001).view(3, 3001, -1)
    tasks = [None if alpha is None else alpha[i : i + 1] for i in range(3)]
    alone = [family.operator(task, u[i : i + 1], x[i]) for i, task in enumerate(tasks)]
    assert_close(family.operator(alpha, u, x), torch.cat(alone))


def test_bad_requests():
    with pytest.raises(ValueError, match="choose from conservation"):
        generate("burgers", tasks=1, inputs=1, seed=0)
    with pytest.raises(ValueError, match="inputs must be"):
        generate("conservation", tasks=1, inputs=0, seed=0)
    with pytest.raises(ValueError, match="over the limit"):
        generate("conservation", tasks=10000, inputs=50, seed=0)
