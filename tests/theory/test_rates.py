import math

import pytest
from pytest import approx

from mno_ext import theory
from mno_ext.theory import Size

DIMS = dict(d_W=1, d_U=2)
SMALL = theory.Architecture(
    (
        theory.Family(math.log(2), depth=2, nonzeros=10, log_weight=math.log(3)),
        theory.Family(math.log(3), depth=3, nonzeros=20, log_weight=math.log(2)),
        theory.Family(math.log(4), depth=4, nonzeros=30, log_weight=0),
    )
)


def small_entropy(eta, constant=1, T_constant=1):
    """Eq. 32 and 33 for SMALL, in plain floats."""
    T = T_constant * 24 * (2 * 3 + 3 * 2**2 + 4)
    logs = [math.log(factor * T / eta) for factor in (1, 2 * 3, 3 * 2, 4)]
    return constant * 24 * (logs[0] + 10 * logs[1] + 20 * logs[2] + 30 * logs[3])


def test_table_2():
    assert theory.log_second_stage_accuracy(0.1, 3) == approx(math.log(0.1))
    assert theory.log_second_stage_accuracy(0.1, 3, strategy="nested") == approx(math.log(1e-4))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("parallel", {"l": (4, 4, 4), "b": (16, 16, 16), "tau": (8, 1, 16)}),
        ("nested", {"l": (4, 2, 4), "b": (16, 4, 16), "tau": (4, 2, 4)}),
    ],
)
def test_table_3_at_one_half(strategy, expected):
    table = theory.subnetwork_scalings(0.5, **DIMS, d_V=3, strategy=strategy)
    for name, (count, depth, weight) in expected.items():
        found = [math.exp(size.log) for size in table[name].values()]
        assert found == approx([count, 1, depth, depth, weight])


def test_table_3_outlives_a_float_and_takes_its_constants():
    nested = theory.subnetwork_scalings(1e-3, **DIMS, d_V=1, strategy="nested")["b"]["count"]
    assert str(nested) == "10^10^3000"
    table = theory.subnetwork_scalings(0.1, **DIMS, d_V=1, constant=100, d=3)
    assert str(table["l"]["count"]) == "10^32.0" and str(table["l"]["width"]) == "100"
    assert table["tau"]["depth"].log == approx(math.log(100 * math.log(10)))


def test_parameter_counts():
    assert theory.parameter_count(0.1, **DIMS, d=2).log == approx(200 * math.log(10))
    assert str(theory.parameter_count(0.1, **DIMS, strategy="nested")) == "10^10^10"


@pytest.mark.parametrize("strategy", ["parallel", "nested"])
@pytest.mark.parametrize("eps", [0.9, 0.1, 1e-8])
def test_accuracy_inverts_the_count(eps, strategy):
    options = dict(**DIMS, strategy=strategy, constant=7, d=1.5)
    assert theory.accuracy_for(theory.parameter_count(eps, **options), **options) == approx(eps)


@pytest.mark.parametrize("strategy", ["parallel", "nested"])
def test_the_asymptotic_inverse_approaches_the_exact_one(strategy):
    options = dict(d_W=1, d_U=1, strategy=strategy)
    ratios = [
        theory.approximation_rate(theory.parameter_count(eps, **options), **options).value / eps
        for eps in (1e-3, 1e-10, 1e-100)
    ]
    assert ratios == sorted(ratios, reverse=True) and ratios[-1] == approx(1, abs=0.03)
    assert "zero network" in theory.approximation_rate(Size(9), **options, constant=1e9).vacuous


def test_theorem_sizes_are_as_printed():
    eps = 0.25
    task, branch, trunk = theory.theorem_architecture(eps, **DIMS, d_V=3).families
    assert math.exp(task.log_count) == approx((2 * math.sqrt(8) / eps) ** 8)
    assert branch.log_count == approx(64 * math.log(8 * 8 / eps))
    assert branch.depth == approx(64**2 * math.log(64 * 8 / eps))
    assert math.exp(trunk.log_count) == approx((4 * math.sqrt(3) / eps) ** 3)
    assert math.exp(trunk.log_weight) == approx(3**2.5 * eps**-4 * 2**8)
    constants = theory.Constants(C_prime=5, C_U=2, nonzeros=3)
    joint, _ = theory.theorem_architecture(
        eps, **DIMS, d_V=3, form="concatenated", constants=constants
    ).families
    assert joint.log_count == approx(24 * math.log(20 * math.sqrt(24) / eps))
    assert joint.nonzeros == approx(3 * 24**2 * math.log(24 * 4 / eps))
    assert math.exp(SMALL.log_parameters) == approx(24 + 20 + 60 + 120)


def test_the_sizes_give_the_exponent_one_plus_half_d():
    eps = 1e-30
    log_count = theory.theorem_architecture(eps, d_W=2, d_U=1, d_V=1).log_parameters
    assert log_count / ((2 / eps) ** 2 * math.log(1 / eps)) == approx(1 + 2 / 2, rel=0.02)


def test_metric_entropy():
    found = theory.log_metric_entropy(SMALL, log_eta=math.log(0.01), constant=2, T_constant=5)
    assert math.exp(found) == approx(small_entropy(0.01, 2, 5))


def test_eq_9_term_by_term():
    found = theory.generalization_bound(
        SMALL, eps=0.1, n_alpha=10**8, n_u=5, n_x=20, sigma=0.3, bound=2.0
    )
    eta, n = 8e-8, 1e10
    entropy = small_entropy(eta) + math.log(2)
    expected = [
        4 * 0.1**2,
        eta * (8 * 0.3 + 6),
        8 * 0.3 * eta / math.sqrt(n) * math.sqrt(entropy),
        16 * 0.3**2 / n * entropy,
        112 * 4 / 3e8 * small_entropy(eta / 8),
    ]
    assert list(found.log_terms.values()) == approx([math.log(term) for term in expected])
    assert found.value == approx(sum(expected)) and found.vacuous is None


def test_eq_9_for_the_theorems_class_is_vacuous_until_the_samples_are_astronomical():
    architecture = theory.theorem_architecture(0.1 / 2, d_W=1, d_U=1, d_V=1)
    options = dict(eps=0.1, n_u=1, n_x=1, sigma=0, bound=1.0)
    assert (
        "4 bound^2" in theory.generalization_bound(architecture, n_alpha=10**9, **options).vacuous
    )
    large = theory.generalization_bound(architecture, n_alpha=10**1000, **options)
    assert large.vacuous is None and large.value == approx(0.04)


def test_the_choice_of_eps_and_the_rates():
    n = 10**400
    ratio = math.log(n) / math.log(math.log(n))
    printed = (2 / (4 * 2) * ratio) ** -0.5
    assert theory.balanced_eps(n, **DIMS) == approx(4 * printed)
    assert theory.balanced_eps(n, **DIMS, constants=theory.Constants(C_W=4, C_U=4)) == approx(
        printed
    )
    assert theory.generalization_rate(n, **DIMS, constant=3).value == approx(3 / ratio)
    slower = math.log(math.log(n)) / math.log(math.log(math.log(n)))
    assert theory.generalization_rate(n, **DIMS, strategy="nested").value == approx(slower**-2)


def chained(n, eps, d_V=1, **sizes):
    architecture = theory.theorem_architecture(eps / 2, d_V=d_V, **sizes)
    return theory.generalization_bound(
        architecture, eps=eps, n_alpha=n, n_u=1, n_x=1, sigma=0.1, bound=1.0
    )


@pytest.mark.parametrize(("d_W", "d_U", "d_V"), [(1, 1, 1), (2, 1, 3), (1, 3, 2), (2, 2, 1)])
@pytest.mark.parametrize(
    "constants",
    [None, theory.Constants(C_W=0.3, C_U=2, cover=5, C_prime=10)],
    ids=["ones", "mixed"],
)
def test_the_chained_bound_falls_at_the_theorems_rate(d_W, d_U, d_V, constants):
    dims, ratios = dict(d_W=d_W, d_U=d_U), []
    for n in (10**10_000, 10**30_000, 10**100_000):
        eps = theory.balanced_eps(n, **dims, constants=constants)
        found = chained(n, eps, d_V, **dims, constants=constants)
        assert found.value == approx(4 * eps**2)
        assert found.log_terms["tasks"] < -math.log(n) / 2  # the proof's T_2
        ratios.append(found.value / theory.generalization_rate(n, **dims).value)
    assert ratios == approx([ratios[0]] * 3)


def test_the_chain_is_vacuous_at_real_sizes_and_diverges_at_the_printed_eps():
    dims = dict(d_W=1, d_U=1)
    for n in (100, 10**9, 10**49):
        assert chained(n, theory.balanced_eps(n, **dims), **dims).vacuous
    for n in (10**50, 10**1000):
        found = chained(n, theory.balanced_eps(n, **dims), **dims)
        assert found.vacuous is None
        assert found.value == approx(2304 * theory.generalization_rate(n, **dims).value)
        assert chained(n, theory.balanced_eps(n, **dims) / 4, **dims).log > math.log(n) / 3


def test_rates_say_when_n_is_too_small():
    assert "worsens" in theory.generalization_rate(15, **DIMS).vacuous
    assert theory.generalization_rate(16, **DIMS).vacuous is None
    assert "worsens" in theory.generalization_rate(10**6, **DIMS, strategy="nested").vacuous
    for n, strategy in [(1, "parallel"), (2, "parallel"), (15, "nested")]:
        with pytest.raises(ValueError, match="defined only for n >"):
            theory.generalization_rate(n, **DIMS, strategy=strategy)


def test_minimax_envelope():
    options = dict(**DIMS, eta=1.75, delta=0.25)
    found = theory.minimax_envelope(1e-3, **options, c=2, d=3)
    assert found.lower.log == approx(20) and found.upper.log == approx(3e6 * math.log(1e3))
    assert found.vacuous is None
    assert theory.complexity_lower_bound(1e-6, eta=1.75, delta=0.25, r=2).log == approx(10)
    assert "exceeds" in theory.minimax_envelope(0.9, **options).vacuous
    assert "eps_bar" in theory.minimax_envelope(0.1, **options, eps_bar=0.01).vacuous
    assert "one parameter" in theory.minimax_envelope(0.1, **options, lower_constant=1e-9).vacuous
    with pytest.raises(ValueError, match="eta must exceed"):
        theory.minimax_envelope(0.1, **DIMS, eta=1.5, delta=0.1)


@pytest.mark.parametrize("count", [2.5e6, 10**400])
def test_a_count_may_be_a_plain_number(count):
    size, dims = Size.from_log(math.log(count)), {"d_W": 1, "d_U": 2}
    assert theory.accuracy_for(count, **dims) == theory.accuracy_for(size, **dims)
    assert theory.approximation_rate(count, **dims) == theory.approximation_rate(size, **dims)
