import pytest
import torch

from mno_ext.training.soap import MAX_ROTATED_AXIS, Soap


def run(shapes, gradient_of, steps, rate=0.01, **options):
    parameters = [torch.nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in shapes]
    optimiser = Soap(parameters, **options)
    for step in range(steps):
        for index, parameter in enumerate(parameters):
            parameter.grad = gradient_of(step, index, parameter.detach())
        optimiser.step(rate)
    return [parameter.detach() for parameter in parameters]


def noise(seed, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("shape", [(), (7,), (1, MAX_ROTATED_AXIS + 1)])
def test_without_a_rotation_it_is_adam(shape):
    expected = torch.nn.Parameter(torch.zeros(shape, dtype=torch.float64))
    adam = torch.optim.Adam([expected], lr=0.01, betas=(0.9, 0.99), eps=0)
    for step in range(25):
        expected.grad = noise(step, shape)
        adam.step()
    (found,) = run([shape], lambda step, *_: noise(step, shape), 25, betas=(0.9, 0.99), eps=0)
    torch.testing.assert_close(found, expected.detach())


def test_stacked_parameters_move_as_they_would_alone():
    shapes = [(3, 4, 5), (5,), (3, 4, 5)]
    together = run(shapes, lambda step, index, p: noise(3 * step + index, p.shape), 45)
    (alone,) = run(shapes[2:], lambda step, _, p: noise(3 * step + 2, p.shape), 45)
    torch.testing.assert_close(together[2], alone)


def test_rotating_the_gradients_rotates_the_path():
    """Adam lacks this property, and a basis applied on the wrong axis or side would too."""
    rotations = [torch.linalg.qr(noise(size, (size, size))).Q for size in (3, 4, 5)]

    def rotate(tensor):
        return torch.einsum("abc,ai,bj,ck->ijk", tensor, *rotations)

    (plain,) = run([(3, 4, 5)], lambda step, _, p: noise(step, p.shape), 45)
    (rotated,) = run([(3, 4, 5)], lambda step, _, p: rotate(noise(step, p.shape)), 45)
    torch.testing.assert_close(rotated, rotate(plain))


def test_a_weight_in_a_subspace_moves_as_its_coordinates_would():
    basis = noise(0, (9, 4))
    weight = torch.nn.Parameter(torch.zeros(4, 9, dtype=torch.float64))
    optimiser = Soap([weight], subspaces={weight: basis})
    for step in range(25):
        weight.grad = noise(step, (4, 9))
        optimiser.step(0.01)
    (coordinates,) = run([(4, 4)], lambda step, *_: noise(step, (4, 9)) @ basis, 25)
    torch.testing.assert_close(weight.detach(), coordinates @ basis.T)
