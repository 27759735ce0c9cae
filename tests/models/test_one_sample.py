"""Calls for one sample keep work from one to the next. They must never be stale or different."""

import copy
import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import mno_ext as mno
from decade_cases import mixed
from few_run_cases import kernel
from mno_ext.models import Affine, OutputScale, Radial, Scaling, pipeline
from mno_ext.models.one_sample import memory
from mno_ext.ops import libraries
from mno_ext.training.soap import Soap
from zoo import KINDS, assert_near, make, runs


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def arguments(model, points=11, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (1, model.alpha_dim), (1, model.u_dim), (points, model.x_dim)
    return [s[1] and torch.rand(s, generator=generator, dtype=dtype) for s in shapes]


def general(model, *call):
    with mock.patch.object(memory, "predict", return_value=None), mno.backend("reference"):
        return model(*call)


def check(model, *call, tolerance=2e-5):
    """The first call, the one that keeps and one that reuses give the same bits."""
    expected, first = general(model, *call), model(*call)
    size = float(expected.nan_to_num().abs().max())
    torch.testing.assert_close(first, expected, rtol=0, atol=tolerance * size, equal_nan=True)
    for _ in range(2):
        torch.testing.assert_close(model(*call), first, rtol=0, atol=0, equal_nan=True)
    return first


def is_kept(model, *call):
    return memory.predict(model, *call) is not None


def affine(size, knee=None, kind=Affine, *more):
    return kind(torch.rand(size) - 0.5, 0.5 + torch.rand(size), -1, 1, knee, *more)


def scaled(model, curved=False):
    m, q, c = model.alpha_dim or 0, model.u_dim or 0, model.channels or 1
    alpha, u, y = affine(m) if m else None, affine(q) if q else None, affine(c)
    if curved:
        alpha = affine(m, torch.arange(m) % 2 / 10) if m else None
        u = affine(q, None, Radial, torch.arange(q) % 3 + (q == 1)) if q else None
        signs, growth = (torch.arange(c) + 2) % 3 - 1, torch.rand(2 + m + q + m * m, c) / 20
        y = affine(c, torch.arange(c) % 2, OutputScale, signs, growth)
    model.scaling = Scaling(alpha=alpha, u=u, x=affine(model.x_dim), y=y)
    return model.eval()


@pytest.fixture(scope="module")
def fitted_kernel():
    with torch.enable_grad():
        return kernel(mno.Dataset(**mixed(40, 0)), steps=10)


def modal(shape=(7,), alpha_dim=2, channels=2, rank=0):
    """With random weights, on 5 x 12 nodes, and with three fields on a ring of this shape."""
    torch.manual_seed(0)
    size, m, ring = math.prod(shape or [5]), alpha_dim or 0, None
    if shape:
        ring = {"shape": shape, "fields": 3, "leading": 2, "others": m, "slots": 4 * size}
    layout = {"nodes": [5, 12], "mesh": [[0], [1]], "ring": ring, "affine": rank}
    sizes = {"width": 13, "depth": 2, "modes": 19, "channels": channels}
    model = mno.ModalMNO(alpha_dim, 3 * size, 2, layout=layout, **sizes)
    for tensor in filter(torch.is_floating_point, [model.head, *model.buffers()]):
        tensor.normal_()
    model.nodes.points.copy_(torch.cartesian_prod(*(torch.linspace(-2, 2, n) for n in (5, 12))))
    model.nodes.metric.fill_(1), model.nodes.order.copy_(torch.arange(60).view(5, 12))
    if shape:
        model.ring.columns.copy_(m + torch.randperm(3 * size).view(3, size))
        model.ring.others.copy_(torch.arange(m)), model.ring.slots.random_(4 * size)
    return scaled(model)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(KINDS),
    sizes=st.sampled_from([(2, 3), (None, 19), (9, None), (1, 33)]),
    options=st.fixed_dictionaries(
        {
            "width": st.integers(3, 37),
            "depth": st.sampled_from([1, 3, (2, 0, 2)]),
            "activation": st.sampled_from(["relu", "gelu", "silu", "tanh"]),
            "channels": st.sampled_from([None, 1, 3]),
            "clip": st.sampled_from([None, 0.7]),
            "fourier_features": st.integers(0, 2),
            "periodic": st.sampled_from([None, {1: 0.6}]),
        }
    ),
    curved=st.sampled_from([None, False, True]),
    points=st.integers(1, 150),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_a_network_agrees_with_the_reference(kind, sizes, options, curved, points, dtype):
    model = make(kind, alpha_dim=sizes[0], u_dim=sizes[1], ranks=(3, 5, 18), **options)
    model = model if curved is None else scaled(model, curved)
    call = arguments(model, points, dtype)
    check(model, *call, tolerance=1e-4)
    assert is_kept(model, *call)


@pytest.mark.parametrize("isa", libraries.library(torch.device("cpu")).available_isas())
def test_each_instruction_set_keeps_the_bits(isa):
    model = make(width=41, depth=2, u_dim=35, ranks=(5, 7, 21), channels=2)
    before = libraries.library(torch.device("cpu")).isa()
    try:
        libraries.use_instruction_set(isa)
        check(model, *arguments(model, 83))
    finally:
        libraries.use_instruction_set(before)


def test_a_kernel_and_a_mean_agree_with_the_reference(fitted_kernel):
    network = scaled(make(u_dim=2, x_dim=1, channels=3))
    network.schema = fitted_kernel.schema
    shares = [[0.2, 1, 0.5], [0.8, 0, 0.5]]
    mean = mno.Mean([fitted_kernel, network], shares=shares).eval()
    nested = mno.Mean([mean, network, network], clip=0.3)
    alpha, u, between = arguments(network, dtype=torch.float64)
    nodes, run = fitted_kernel.points, fitted_kernel.split_inputs(fitted_kernel.runs[:1])
    for model, tolerance in ((fitted_kernel, 1e-8), (mean, 2e-5), (nested, 2e-5)):
        for x in (between, nodes, nodes[3:9]):
            for rows in ((alpha, u), run, (50 * alpha, -u), (alpha * torch.nan, u)):
                check(model, *rows, x, tolerance=tolerance)
        check(model, alpha.float(), u.float(), between.float())
        assert is_kept(model, alpha, u, between)
    mean.shares[0][0], mean.shares[1][0] = 0.9, 0.1
    check(mean, alpha, u, between)


@pytest.mark.parametrize(
    ("shape", "alpha_dim", "channels", "rank"),
    [(None, 2, None, 0), (None, 2, 2, 3), ((7,), 2, 2, 0), ((3, 4), None, None, 0)],
)
def test_a_modal_model_agrees_with_the_reference(shape, alpha_dim, channels, rank):
    model = modal(shape, alpha_dim, channels, rank)
    nodes = model.scaling.x.restore(model.nodes.points)
    for seed in range(6):  # each has another shift
        alpha, u, between = arguments(model, dtype=torch.float64, seed=seed)
        for x in (between, nodes, nodes[3:9]):
            check(model, alpha, u, x)
    check(model, alpha, u * torch.nan, between)
    assert is_kept(model, alpha, u, between)


def test_a_loop_prepares_each_set_of_points_once():
    model = make()
    alpha, u, x = arguments(model)
    with runs([]), mock.patch.object(pipeline, "trunk", wraps=pipeline.trunk) as trunk:
        for step in range(5):
            model(alpha + step, u, x), model(alpha, u - step, x[:4].clone())
            model.u_branch.layers[0].bias += 1  # nothing that is kept depends on it
    assert trunk.call_count == 2


def test_every_shape_of_one_sample():
    model = make(channels=2)
    alpha, u, x = arguments(model)
    check(model, alpha[0], u[0], x)
    check(model, alpha[None], u[None], x[None, None])
    check(model, alpha, u.double(), x.T.contiguous().T)
    check(model, alpha, u, x.index_fill(0, torch.tensor(3), torch.nan))
    for tensor in (alpha, u, x):
        tensor.resize_(100)  # which a NumPy view would forbid


@pytest.mark.parametrize("which", ["network", "kernel", "modal"])
def test_a_write_to_any_tensor_is_seen(which, fitted_kernel):
    model = modal() if which == "modal" else copy.deepcopy(fitted_kernel)
    if which == "network":
        model = scaled(make(depth=2, fourier_features=1, periodic={0: 0.7}, channels=2), True)
    call, moved = arguments(model, dtype=torch.float64), 0
    for tensor in filter(torch.is_floating_point, [*model.parameters(), *model.buffers()]):
        *_, before = (model(*call) for _ in range(3))
        tensor.data.numpy()[...] *= 0.9
        after = model(*call)
        assert after.equal(copy.deepcopy(model)(*call))
        moved += not after.equal(before)
    assert moved >= 13


def soap_step(model):
    with torch.enable_grad():
        optimiser = Soap(model.parameters())
        for _ in range(3):
            model(*arguments(model)).square().sum().backward()
            optimiser.step(0.05)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def unregistered(model):
    layer = model.trunk.layers[0]
    weight = layer.weight.detach().clone()
    del layer.weight
    layer.weight = weight
    check(model, *arguments(model))
    weight *= 2


def tied(model):
    model.u_branch.layers[1] = model.trunk.layers[1]
    check(model, *arguments(model))
    model.trunk.layers[1].weight.data *= 2


def shared_memory(model):
    model.share_memory()
    model.theta.data *= 2


def transposed(model):
    weight = model.u_branch.layers[1].weight
    weight.data = weight.data.T


CHANGES = {
    "optimiser": soap_step,
    "state": lambda m: m.load_state_dict({k: v * 0.9 for k, v in m.state_dict().items()}),
    "new data": lambda m: setattr(m.theta, "data", 2 * m.theta.data),
    "new parameter": lambda m: setattr(m, "theta", nn.Parameter(2 * m.theta)),
    "new layer": lambda m: m.trunk.layers.__setitem__(1, nn.Linear(6, 6)),
    "new scaling": scaled,
    "clip": lambda m: setattr(m, "clip", 0.01),
    "rounding": lambda m: m.bfloat16().float(),
    "dtype": lambda m: m.double(),
    "activation": lambda m: setattr(m.u_branch, "activation", "tanh"),
    "hook": lambda m: m.u_branch.layers[0].register_forward_hook(lambda *a: 2 * a[2]),
    "method": lambda m: setattr(m.u_branch, "forward", lambda rows: rows),
    "pruning": lambda m: prune.l1_unstructured(m.trunk.layers[0], "weight", 0.5),
    "parametrization": lambda m: parametrize.register_parametrization(m, "theta", Doubled()),
    **{each.__name__: each for each in (unregistered, tied, shared_memory, transposed)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_seen(change):
    model = scaled(make(depth=2))
    call = arguments(model)
    before = check(model, *call)
    CHANGES[change](model)
    assert not check(model, *call).equal(before)


def test_a_change_to_the_points_is_seen_and_results_are_the_callers_own():
    model = make()
    alpha, u, x = arguments(model)
    before = check(model, alpha, u, x)
    model(alpha, u, x).zero_()
    assert model(alpha, u, x).equal(before)
    x.numpy()[-1, -1] += 0.5
    assert not check(model, alpha, u, x).equal(before)


def test_copies_and_files_keep_nothing(tmp_path):
    model = scaled(make())
    call = arguments(model)
    before = check(model, *call)
    mno.save(model, tmp_path / "model.safetensors")
    loaded = mno.load(tmp_path / "model.safetensors")
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded]
    shallow = copy.copy(model)
    shallow.clip = 0.01
    assert check(shallow, *call).abs().max() <= 0.01
    model.theta.data *= 2
    assert all(check(other, *call).equal(before) for other in others)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("which", ["network", "kernel", "modal", "mean", "own"])
def test_a_snapshot_is_the_model_as_it_was(which, fitted_kernel):
    model = {
        "network": lambda: scaled(make(channels=2)),
        "kernel": lambda: copy.deepcopy(fitted_kernel),
        "modal": modal,
        "mean": lambda: mno.Mean([modal(), scaled(make(u_dim=21, channels=2))]).eval(),
        "own": lambda: make(u_branch=nn.Linear(3, 3)).eval(),
    }[which]()
    x = arguments(model, dtype=torch.float64)[2]
    old, old_x = copy.deepcopy(model), x.clone()
    with torch.inference_mode():
        function = model.at(x.numpy())
    for tensor in filter(torch.is_floating_point, [x, *model.parameters(), *model.buffers()]):
        tensor.data *= 0.5
    for seed in (0, 1, 2, 0):
        alpha, u, _ = arguments(model, dtype=torch.float64, seed=seed)
        found = function(alpha[0].tolist(), np.flip(u[0].flip(0).numpy()))
        assert isinstance(found, np.ndarray)
        assert_near(torch.tensor(found), general(old, alpha[0], u[0], old_x), 1e-5)
    assert pickle.loads(pickle.dumps(function))(alpha, u)[0].equal(torch.tensor(found))
    with torch.enable_grad():
        rows = [torch.cat([each, 2 * each]).requires_grad_() for each in (alpha, u)]
        slopes = [torch.autograd.grad(y.sum(), rows) for y in (function(*rows), old(*rows, old_x))]
    assert_near(*slopes)
    with pytest.raises(ValueError, match="alpha must have shape"):
        function([1.0], u[0])
    with pytest.raises(ValueError, match=r"x must have shape \(J, "):
        model.at(x[0])


def test_a_snapshot_takes_arrays_as_readers_give_them():
    model = make()
    alpha, u, x = (each.numpy() for each in arguments(model, dtype=torch.float64))
    function = model.at(x)
    assert np.array_equal(function(alpha.astype(">f8"), np.ma.array(u)), function(alpha, u))
    assert np.isnan(function(alpha, np.ma.masked_equal(u, u.max()))).all()
    with pytest.raises(TypeError, match="alpha must hold real numbers"):
        function({"k": 1.0}, u)


def test_threads_share_a_model():
    model = make(width=32)
    calls = [arguments(model, 20 + seed % 6, seed=seed % 6) for seed in range(120)]
    expected = [copy.deepcopy(model)(*call) for call in calls[:6]] * 20
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(torch.no_grad()(lambda call: model(*call)), calls)
    assert all(map(torch.equal, found, expected))


def test_gradients_and_modes_take_the_general_route():
    model = make()
    alpha, u, x = call = arguments(model)
    with torch.inference_mode():
        before = check(model, *call)
    assert not model(*call).is_inference()
    with FlopCounterMode(display=False):
        assert not is_kept(model, *call)
    assert torch.func.jacfwd(lambda a: model(a, u, x))(alpha).any()
    with torch.enable_grad():
        assert model(*call).requires_grad
        assert model.requires_grad_(False)(*call).equal(before)
        assert model(alpha.clone().requires_grad_(), u, x).requires_grad
        model.trunk.layers[0].bias.requires_grad_()
        assert model(*call).requires_grad


def test_bad_arguments_keep_their_messages():
    model = make()
    alpha, u, x = arguments(model)
    check(model, alpha, u, x)
    for call, message in [
        ((u, alpha, x), r"alpha must have shape \(..., 2\)"),
        ((alpha[0], u, x), "the same number of axes"),
        ((None, torch.cat([alpha, u], 1), x), "alpha must be a torch.Tensor"),
        ((alpha, u, x.numpy()), "x must be a torch.Tensor"),
        ((alpha, u, x[None, None]), "x must have shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model(*call)
    model.scaling = Scaling(alpha=Affine([1e9] * 2, 1, 0, 1), u=None, x=affine(2), y=affine(1))
    check(model, alpha.double() + 1e9, u, x)
    with pytest.raises(ValueError, match="give it as float64"):
        model(alpha + 1e9, u, x)
