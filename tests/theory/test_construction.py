import itertools
import math
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext
from mno_ext import theory
from theory.cases import (
    CASES,
    LINE,
    SQUARE,
    WIDE,
    constants,
    hard_inputs,
    kernel,
    measured_error,
    pointwise,
)

FORMS = ["separable", "concatenated"]


def sensor_values(net, count=5):
    return LINE.sample(count, seed=1)(net.alpha_sensors), LINE.sample(count, seed=2)(net.u_sensors)


@pytest.mark.parametrize("bumps", ["auto", "simplex"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CASES)
def test_the_guarantee_holds_on_kinked_constant_and_spiked_inputs(name, form, bumps):
    G, arguments = CASES[name]
    net = theory.construct(G, **arguments, eps=0.1, form=form, bumps=bumps)
    assert net.plan.alpha_cover.space.contains(hard_inputs(net.plan.alpha_cover, 3, 1)).all()
    assert 0 < measured_error(net, 20) <= net.plan.promised_error <= 0.1


def test_the_guarantee_holds_with_product_bumps_on_a_2d_domain():
    net = theory.construct(pointwise, **constants(SQUARE, SQUARE, SQUARE), eps=0.2, bumps="product")
    assert measured_error(net, 20) <= 0.2


@pytest.mark.parametrize("eps", [0.2, 0.05, 0.01])
def test_the_promise_is_nearly_attained(eps):
    assert 0.6 * eps < measured_error(theory.construct(pointwise, **constants(), eps=eps), 5) <= eps


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    dim=st.integers(1, 2),
    half_width=st.floats(0.1, 5),
    lipschitz=st.floats(0, 3),
    bounds=st.tuples(st.floats(0.1, 20), st.floats(0.1, 20)),
    gains=st.tuples(st.floats(0, 4), st.floats(0, 4)),
    share=st.floats(0.3, 2),
    form=st.sampled_from(FORMS),
)
def test_the_guarantee_holds_for_any_constants(
    dim, half_width, lipschitz, bounds, gains, share, form
):
    W, U = (theory.LipschitzSpace(dim, half_width, lipschitz, bound) for bound in bounds)
    V = replace(W, lipschitz=lipschitz * sum(gains), bound=gains[0] * W.bound + 4 * U.bound)
    eps = share * V.lipschitz * V.radius + 1e-3

    def G(alpha, u, x):
        return gains[0] * alpha(x) + gains[1] * u(x)

    net = theory.construct(G, **constants(W, U, V, *gains), eps=eps, form=form, max_calls=400)
    assert measured_error(net, 4) <= net.plan.promised_error <= eps


@pytest.mark.parametrize("bumps", ["product", "simplex"])
def test_the_value_is_eq_5_summed_over_literal_networks(bumps):
    net = theory.construct(kernel, **constants(), eps=0.2, bumps=bumps)
    alpha, u = sensor_values(net, 1)
    x = torch.tensor([[0.213]], dtype=torch.float64)
    factors = [
        [(node, family.network(node)(z).item()) for node in family.active(z)[1]]
        for family, z in [(net.l, alpha), (net.b, u), (net.tau, x)]
    ]
    total = sum(
        net.theta(*(node for node, _ in term)) * math.prod(value for _, value in term)
        for term in itertools.product(*factors)
    )
    assert net(alpha, u, x).item() == pytest.approx(total, abs=1e-12)


def test_theta_is_g_at_the_nodes():
    net = theory.construct(pointwise, **constants(), eps=0.1)
    top, middle = net.l.size - 1, [net.b.nodes // 2] * net.b.inputs  # alpha = 1 and u = 0
    assert net.theta(top, middle, 0) == pytest.approx(0.5)
    assert net.theta(0, 0, 3) == pytest.approx(-1)


@pytest.mark.parametrize("bumps", ["product", "simplex"])
@pytest.mark.parametrize(("form", "eps"), [("separable", 0.25), ("concatenated", 0.5)])
def test_a_small_case_runs_as_a_sparse_model_on_the_native_contraction(form, eps, bumps):
    net = theory.construct(pointwise, **constants(), eps=eps, form=form, bumps=bumps)
    state = torch.get_rng_state()
    model = net.to_model()
    assert torch.equal(state, torch.get_rng_state())
    assert type(model) is (mno_ext.SeparableMNO if form == "separable" else mno_ext.DeepONetC)
    assert model.pattern is not None and theory.complexity(model).relu
    alpha = hard_inputs(net.plan.alpha_cover, 6, 1)(net.alpha_sensors)
    u, x = hard_inputs(net.plan.u_cover, 6, 2)(net.u_sensors), LINE.grid(23)
    with mno_ext.backend("native"), torch.no_grad():
        found = model(alpha.float(), u.float(), x.float())
    torch.testing.assert_close(found.double(), net(alpha, u, x), rtol=0, atol=2e-6)


@pytest.mark.parametrize("bumps", ["product", "simplex"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("output", "dtype"),
    [(0, torch.float32), (3, torch.float32), (3e3, torch.float64), (3e6, torch.float64)],
)
def test_a_model_keeps_the_guarantee_at_any_size_of_output(output, dtype, form, bumps):
    def G(alpha, u, x):
        return output + pointwise(alpha, u, x)

    arguments = constants(V=replace(LINE, bound=output + 1), eps=0.35, form=form, bumps=bumps)
    net = theory.construct(G, **arguments)
    model, x = net.to_model(), LINE.grid(31)
    alpha, u = hard_inputs(net.plan.alpha_cover, 9, 1), hard_inputs(net.plan.u_cover, 9, 2)
    inputs = alpha(net.alpha_sensors), u(net.u_sensors), x
    found = model(*inputs)
    assert model.theta.dtype == dtype
    assert (found - net(*inputs)).abs().max() <= net.plan.budget["rounding"]
    assert (found - G(alpha, u, x)).abs().max() <= net.plan.promised_error
    assert theory.measure(model).clip >= found.abs().max()


def test_a_float64_model_is_saved_and_loaded_exactly(tmp_path):
    arguments = constants(V=replace(LINE, bound=3e6), eps=0.35)
    net = theory.construct(lambda *inputs: 2.9e6 + pointwise(*inputs), **arguments)
    model, inputs = net.to_model(), (*sensor_values(net), LINE.grid(7))
    mno_ext.save(model, tmp_path / "model.safetensors")
    own = {name: getattr(net.to_model(), name) for name in ("alpha_branch", "u_branch", "trunk")}
    assert torch.equal(mno_ext.load(tmp_path / "model.safetensors", **own)(*inputs), model(*inputs))


def test_a_model_holds_only_the_entries_that_lipschitz_inputs_reach():
    net = theory.construct(pointwise, **constants(lipschitz_u=0), eps=0.1)
    net = replace(net, G=lambda alpha, u, x: alpha(x) / 2)
    model, (alpha, u), x = net.to_model(), sensor_values(net, 20), LINE.grid(7)
    assert len(model.theta) < 0.3 * math.prod(model.ranks)
    torch.testing.assert_close(model(alpha, u, x), net(alpha, u, x), rtol=0, atol=2e-6)


@pytest.mark.parametrize("eps", [0.15, 0.1])
def test_a_large_case_refuses_to_convert_before_calling_g(eps):
    with pytest.raises(ValueError, match="larger eps"):
        theory.construct(lambda *_: 1 / 0, **constants(), eps=eps).to_model()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bumps", ["product", "simplex"])
def test_the_stated_worst_case_is_what_g_is_asked_for(bumps, form):
    calls = []

    def counted(alpha, u, x):
        calls.append(len(alpha(x)))
        return pointwise(alpha, u, x)

    net = theory.construct(counted, **constants(), eps=0.1, form=form, bumps=bumps)
    assert not calls and f"at worst {net.plan.worst_calls}" in str(net)
    alpha, u = sensor_values(net, 1)
    if bumps == "product":  # constants, half-way between two nodes
        alpha, u = (torch.full_like(z, net.b.spacing[0].item() / 2) for z in (alpha, u))
    net(alpha, u, LINE.grid(3))
    assert sum(calls) == net.plan.worst_calls


@pytest.mark.parametrize("bumps", ["auto", "product", "simplex"])
@pytest.mark.parametrize("space", [LINE, SQUARE])
@pytest.mark.parametrize("eps", [1e-3, 1e-300])
def test_a_refusal_names_an_eps_that_just_fits(eps, space, bumps):
    arguments = constants(space, space, bumps=bumps)
    with pytest.raises(ValueError, match="would fit") as refusal:
        theory.construct(pointwise, **arguments, eps=eps)
    named = float(re.search(r"eps=(\S+) would fit", str(refusal.value))[1])
    assert theory.plan(**arguments, eps=named).worst_calls <= 4096
    with pytest.raises(ValueError, match="max_calls=4096"):
        theory.plan(**arguments, eps=0.9 * named)


def test_constants_in_l_r_convert_by_the_volume():
    def plan(lipschitz_alpha, lipschitz_u, **r):
        return theory.plan(
            **constants(WIDE, WIDE, LINE, lipschitz_alpha, lipschitz_u), eps=0.2, **r
        )

    assert plan(0.25, 0.125, r=2) == plan(0.5, 0.25)
    assert plan(0.25, 0.125, r=(math.inf, 1)) == plan(0.25, 0.5)


def test_leading_axes_broadcast_and_points_may_differ_per_sample():
    net = theory.construct(kernel, **constants(), eps=0.1)
    (alpha, u), x = sensor_values(net, 3), LINE.grid(12).view(3, 4, 1)
    crossed = net(alpha[:, None], u[None], x[None])
    for a, i in itertools.product(range(3), repeat=2):
        torch.testing.assert_close(crossed[a, i], net(alpha[a], u[i], x[i]))
    assert net(alpha[:0], u[:0], x[0]).shape == (0, 4)


def test_bad_inputs_and_bad_operators_are_named():
    net = theory.construct(pointwise, **constants(), eps=0.1)
    (alpha, u), x = sensor_values(net), LINE.grid(3)
    for arguments, message in [
        ((alpha[:, 1:], u, x), "alpha must have shape"),
        ((alpha, u + 3, x), "u reaches"),
        ((alpha * math.nan, u, x), "alpha reaches nan"),
        ((alpha, u, 2 * x), "x reaches"),
        ((alpha, u[None], x), "same number of axes"),
        ((alpha, u[:2], x), "do not broadcast"),
        ((alpha, u, x[None, None]), "x must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            net(*arguments)
    with pytest.raises(ValueError, match="G must return shape"):
        replace(net, G=lambda alpha, u, x: alpha(x)[:, 0])(alpha, u, x)
    with pytest.raises(ValueError, match=r"V\.bound is 1"):
        replace(net, G=lambda alpha, u, x: alpha(x) + 5)(alpha, u, x)
    for name, value in [("eps", 0), ("r", 0.5), ("lipschitz_u", -1), ("form", "nested")]:
        with pytest.raises(ValueError, match=f"{name} must"):
            theory.construct(pointwise, **{**constants(eps=0.1), name: value})


def test_constants_may_be_tensors():
    def planned(half):
        space = theory.LipschitzSpace(1, half, half, 2 * half)
        return theory.plan(
            W=space, U=space, V=space, lipschitz_alpha=half, lipschitz_u=half, eps=half / 4
        )

    assert planned(torch.tensor(0.5)) == planned(0.5)
