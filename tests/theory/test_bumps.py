import math
from itertools import pairwise

import pytest
import torch

from mno_ext import theory
from mno_ext.theory.relu import multiply
from theory.cases import SQUARE, constants, pointwise


def uniform(*shape):
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1


def test_clip_is_a_relu_network_with_six_nonzeros():
    network, f = theory.clip_network(1.5), 4 * uniform(99, 1)
    torch.testing.assert_close(network(f), f.clamp(-1.5, 1.5))
    assert theory.measure_network(network, f) == theory.NetworkClass(1, 1, 3, 1, 6, 3.0, 1.5)


@pytest.mark.parametrize("levels", [1, 3, 6])
def test_products_stay_in_the_unit_interval_and_within_their_bound(levels):
    a, b = torch.cartesian_prod(*[torch.linspace(0, 1, 301, dtype=torch.float64)] * 2).T
    product = multiply(a, b, levels)
    assert 4.0**-levels / 4 < (product - a * b).abs().max() <= 4.0**-levels
    assert product.min() > -1e-15 and product.max() <= 1
    assert product[(a == 0) | (b == 0)].abs().max() == 0


@pytest.mark.parametrize("inputs", [1, 2, 3])
@pytest.mark.parametrize("kind", ["product", "simplex"])
def test_every_literal_network_equals_its_bump_active_or_not(kind, inputs):
    box = (1.0, 0.5, 2.0)[:inputs]
    family = theory.ProductBumps(box, 3, 2) if kind == "product" else theory.SimplexBumps(box, 3)
    z = torch.cat([uniform(200, inputs), torch.ones(1, inputs), -torch.ones(1, inputs)])
    z *= torch.tensor(box)
    rows, nodes, values = family.active(z)
    expected = torch.zeros(len(z), *[3] * inputs, dtype=torch.float64)
    expected.index_put_((rows, *nodes.T), values, accumulate=True)
    found = torch.cat([family.network(p)(z) for p in range(family.size)], dim=1)
    torch.testing.assert_close(found, expected.flatten(1), rtol=0, atol=1e-13)


@pytest.mark.parametrize("eps", [0.05, 0.02])
def test_a_bump_whose_number_overflows_64_bits_is_a_literal_network(eps):
    net = theory.construct(pointwise, **constants(), eps=eps, form="concatenated")
    z = uniform(1, net.b.inputs)
    _, nodes, values = net.b.active(z)
    for node, value in zip(nodes[:3], values, strict=False):
        number = sum(int(i) * net.b.nodes**k for k, i in enumerate(node.flip(0)))
        assert number > 2**64
        assert net.b.network(number)(z).item() == pytest.approx(value.item(), abs=1e-11)


@pytest.mark.parametrize("bumps", ["product", "simplex"])
def test_partition_of_unity_of_eq_29(bumps):
    net = theory.construct(pointwise, **constants(V=SQUARE), eps=0.05, bumps=bumps)
    for family in (net.l, net.b, net.tau):
        z = torch.cat([uniform(300, family.inputs), uniform(99, 1).expand(-1, family.inputs)])
        z *= torch.tensor(family.half_widths)
        rows, nodes, values = family.active(z)
        sums = torch.zeros(len(z), dtype=torch.float64).index_add_(0, rows, values)
        assert (sums - 1).abs().max() <= family.defect + 1e-14 < 0.05 / 100
        assert values.min() > 0 and values.max() <= 1
        assert ((family.centres(nodes) - z[rows]).abs() <= family.reach * family.spacing).all()


def test_depth_grows_as_log_of_one_over_eps_for_a_fixed_number_of_inputs():
    """Inputs with no slope keep one sensor each, so eps alone changes the networks."""
    flat = theory.LipschitzSpace(dim=1, half_width=0.5, lipschitz=0, bound=1)
    sizes = []
    for halvings in range(4, 19, 2):
        plan = theory.plan(**constants(flat, flat, SQUARE), eps=2.0**-halvings)
        sizes.append(theory.measure_network(plan.trunk.network(0)))
    assert {size.width for size in sizes} == {7}
    assert [size.depth - sizes[0].depth for size in sizes] == list(range(8))  # a layer per factor 4
    assert len({b.nonzeros - a.nonzeros for a, b in pairwise(sizes)}) == 1


@pytest.mark.parametrize("eps", [0.2, 0.1, 0.05])
def test_branch_sizes_are_those_in_the_docs(eps):
    family = theory.plan(**constants(), eps=eps).branches[0]
    size, n = theory.measure_network(family.network(0)), family.inputs
    assert (size.depth, size.width) == (3 + (n - 1) * family.levels, max(2 * n, n + 5))
    assert size.depth <= n**2 * (math.log(n) + math.log(1 / eps)) + 3
    hat = theory.measure_network(theory.SimplexBumps(family.half_widths, 3).network(0))
    assert (hat.depth, hat.width) == (3 + math.ceil(math.log2(n)), 2 * n)


@pytest.mark.parametrize(("eps", "sensors", "width"), [(0.1, 3, 8), (0.05, 6, 12), (0.01, 26, 52)])
def test_the_width_grows_with_the_sensors(eps, sensors, width):
    network = theory.plan(**constants(), eps=eps).branches[0].network(0)
    size = theory.measure_network(network)
    assert (size.inputs, size.width) == (sensors, width)
    assert torch.linalg.matrix_rank(network.layers[0].weight) == sensors


@pytest.mark.parametrize("index", [-1, 9, (0, 3), (0,), (0.5, 1.0)])
def test_an_index_outside_the_grid_is_refused(index):
    with pytest.raises(ValueError, match="index"):
        theory.SimplexBumps((1.0, 1.0), 3).network(index)
