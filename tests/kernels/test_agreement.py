"""Values and gradients against the float64 reference, on sizes that fit no tile."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mno_ext as mno
from mno_ext.models import MODELS, Affine, Scaling
from oracle import assert_matches, expected, lively, results, sample

PER_SAMPLE, SHARED = (2, 3), ()
both_layouts = pytest.mark.parametrize("x", [PER_SAMPLE, SHARED], ids=["per-sample", "shared"])


def make(name="separable", alpha_dim=3, u_dim=7, x_dim=2, ranks=(5, 9, 11), **options):
    kind = MODELS[name.removesuffix("-sparse")]
    options = {"width": 21, "depth": 2} | options
    model = lively(kind(alpha_dim, u_dim, x_dim, ranks[: kind.rank_counts[-1]], **options))
    return model.pruned(0.3) if name.endswith("-sparse") else model


@both_layouts
@pytest.mark.parametrize("name", [*MODELS, "separable-sparse", "deeponet-sparse"])
def test_models(machine, name, x):
    model = make(name, channels=2, fourier_features=2)
    assert_matches(machine, model, sample(model, x=x))


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "tanh"])
def test_activations_with_the_narrow_first_layer(machine, activation):
    if activation == "relu" and machine.precision != "float32":
        pytest.skip("rounding moves the kinks; test_small_integers_are_exact covers this")
    model = make(activation=activation, depth=3)
    assert_matches(machine, model, sample(model, x=PER_SAMPLE, points=70), x_gradient=False)


@pytest.mark.parametrize("activation", ["gelu", "silu", "tanh"])
def test_saturated_activations_stay_finite(machine, activation):
    model = make(activation=activation, depth=1)
    with torch.no_grad():
        model.trunk.layers[0].bias[:6] = torch.tensor([-1e9, -200, -30, 30, 200, 1e4])
        model.trunk.layers[1].weight[:, 3:6] /= model.trunk.layers[0].bias[3:6]
    assert_matches(machine, model, sample(model, points=9))


@both_layouts
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (64, 5), (97, 3), (256, 2)])
def test_widths_and_depths(machine, width, depth, x):
    if not machine.fits(width, depth):
        pytest.skip("too little shared memory")
    model = make(width=width, depth=depth)
    assert_matches(machine, model, sample(model, x=x, points=19))


@pytest.mark.parametrize("depth", [7, 16], ids=["streamed-weights", "matrix-head"])
def test_deep_trunks_on_per_sample_points(machine, depth):
    """The plans that a GPU with less shared memory takes at ordinary depths."""
    if machine.precision != "float32" or not machine.fits(21, depth):
        pytest.skip("rounding adds up over so many layers, or too little shared memory")
    model = make(depth=(1, 1, depth), activation="tanh")
    assert_matches(machine, model, sample(model, (1,), (2,), (2,), 130), x_gradient=False)


@pytest.mark.parametrize("name", ["separable", "separable-sparse"])
@pytest.mark.parametrize(
    ("alpha", "u", "x"),
    [
        ((), (), ()),
        ((5,), (5,), (5,)),
        ((3, 1), (1, 4), (1, 4)),
        ((1, 3), (2, 1), (2, 1)),
        ((2, 3, 1), (2, 1, 2), ()),
        ((1,), (1,), (3,)),
    ],
    ids=["single", "paired", "crossed", "swapped", "three-axes", "only-x"],
)
def test_broadcasting(machine, name, alpha, u, x):
    model = make(name, depth=1)
    assert_matches(machine, model, sample(model, alpha, u, x, points=9))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("absent", ["alpha_dim", "u_dim"])
def test_absent_inputs(machine, name, absent):
    model = make(name, depth=1, **{absent: None})
    assert_matches(machine, model, sample(model, (4,), (4,), points=9))


def test_many_samples_inputs_and_features(machine):
    """Several chunks of the head, of the first layers and of the contraction's depth."""
    model = make(u_dim=150, ranks=(3, 70, 67), fourier_features=17, depth=1, channels=3)
    assert_matches(machine, model, sample(model, (3, 1), (3, 31), points=41))


def test_many_points_and_channels(machine):
    model = make(depth=1, channels=5, x_dim=5)
    assert_matches(machine, model, sample(model, (2,), (2,), (2,), points=301))


@pytest.mark.parametrize(
    ("alpha", "u"),
    [
        ((9, 1), (1, 47)),
        ((200,), (200,)),
        ((67, 1), (67, 3)),
        ((47, 1), (1, 7)),
        ((1, 1), (1, 380)),
    ],
    ids=["crossed", "paired", "runs-of-4", "runs-of-8", "one-task"],
)
def test_many_sparse_samples(machine, alpha, u):
    """The CPU takes a task's inputs in runs of 1, 4 or 8."""
    model = make("separable-sparse", ranks=(13, 17, 19), depth=1)
    assert_matches(machine, model, sample(model, alpha, u, points=5))


@pytest.mark.parametrize("inputs", [1, 4, 7])
def test_a_head_too_large_for_the_sparse_tile(machine, inputs):
    if machine.kind != "cpu":
        pytest.skip("only the CPU applies the head in that tile")
    model = make("separable-sparse", ranks=(3, 4, 350), depth=1, channels=9)
    assert_matches(machine, model, sample(model, (47, 1), (47, inputs), points=3))


def test_theta_larger_than_one_slab(machine):
    if machine.kind == "emulated":
        pytest.skip("too slow; the slabs are host code that the CPU shares")
    model = make(ranks=(2, 300, 301), depth=1)
    for alpha, u in [((95, 1), (1, 2)), ((95,), (95,))]:
        assert_matches(machine, model, sample(model, alpha, u, points=9))


@both_layouts
@pytest.mark.parametrize("standardized", [False, True])
def test_mask_clip_and_scaling(machine, x, standardized):
    model = make(channels=2)
    unit, y = Affine(0, 1, -1, 1), Affine([0.2, -0.1], [2.0, 0.5], -1, 1)
    model.scaling = Scaling(alpha=unit, u=unit, x=unit, y=y)
    inputs = sample(model, x=x, points=70)
    with mno.backend("reference"):
        size = model(*inputs).detach().abs()
    model.clip = float(size.quantile(0.7))
    # Rounding must not move a point across the clip's kink.
    clear = ((size / model.clip - 1).abs() > 0.1).all(-1)
    mask = clear & (torch.rand(clear.shape) < 0.8)
    assert (size[mask] > model.clip).any()
    assert_matches(machine, model, inputs, mask, standardized=standardized)


@both_layouts
@pytest.mark.parametrize("name", ["separable", "separable-sparse"])
def test_small_integers_are_exact(machine, name, x):
    """Every product here is exact even in bf16, so a wrong index is a plain inequality."""

    def ternary(like, density):
        return torch.randint_like(like, 2).mul(2).sub(1) * (torch.rand_like(like) < density)

    model = make(name, ranks=(2, 3, 3), width=61, depth=3, activation="relu")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(ternary(parameter, max(0.04, 1.5 / parameter.shape[-1])))
        model.theta.copy_(ternary(model.theta, 1))
        for network in (model.alpha_branch, model.u_branch):
            network.layers[-1].bias.fill_(1)
    inputs = [ternary(t, 0.7) for t in sample(model, x=x, points=75)]
    upstream = ternary(torch.empty(2, 3, 75), 0.05)
    truth = expected(model, inputs, upstream, None)
    found = results(model.to(machine.device), inputs, upstream, None)
    assert truth["dy/dtrunk.layers.0.weight"].any()
    for key in truth:
        if key == "y" or key.startswith("dy/"):
            assert torch.equal(found[key], truth[key]), key


@both_layouts
def test_padding_is_ignored_and_nan_is_not(machine, x):
    model = make(activation="relu", clip=5.0).to(machine.device)
    alpha, u, points = (t.to(machine.device) for t in sample(model, x=x))
    target = torch.randn(2, 3, 37, device=machine.device)
    mask = (torch.arange(37, device=machine.device) < 30).expand(2, 3, 37)
    clean = results(model, (alpha, u, points), target, mask)
    points[..., 30:, :], target[..., 30:] = torch.nan, torch.nan
    for key, value in results(model, (alpha, u, points), target, mask).items():
        assert torch.equal(value, clean[key]), key
    assert torch.equal(model(alpha, u, points).isnan(), ~mask)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("network", ["u_branch", "trunk"])
@pytest.mark.parametrize("layer", [1, 2])
def test_a_broken_weight_shows_even_behind_a_unit_that_is_zero(machine, network, layer, value):
    model = make(activation="relu").to(machine.device)
    with torch.no_grad():
        layers = getattr(model, network).layers
        layers[layer - 1].bias[5] = -100
        layers[layer].weight[3, 5] = value
    assert model(*(t.to(machine.device) for t in sample(model))).isnan().all()


@both_layouts
def test_results_repeat_bit_for_bit(machine, x):
    """The emulation runs threads and blocks in a new order every time."""
    model = make("separable-sparse").to(machine.device)
    inputs, target = sample(model, x=x, points=150), torch.randn(2, 3, 150)
    first, second = (results(copy.deepcopy(model), inputs, target, None) for _ in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_shape(machine, data):
    if machine.precision != "float32":
        pytest.skip("tiny networks cancel to their rounding errors; the indexing is the same")

    def size(most):
        return data.draw(st.integers(1, most))

    torch.manual_seed(size(1000))
    model = make(
        data.draw(st.sampled_from([*MODELS, "separable-sparse"])),
        *(size(6), size(70), size(5), (size(5), size(18), size(18))),
        width=size(70 if machine.fits(70, 3) else 64),
        depth=size(3),
        activation=data.draw(st.sampled_from(["gelu", "silu", "tanh"])),
        fourier_features=size(3) - 1,
        channels=data.draw(st.none() | st.integers(1, 5)),
    )
    shape = size(3), size(4)
    alpha, u, x = ([n if data.draw(st.booleans()) else 1 for n in shape] for _ in range(3))
    inputs = sample(model, alpha, u, x, size(90))
    assert_matches(machine, model, inputs, x_gradient=data.draw(st.booleans()))
