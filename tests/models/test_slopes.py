import pytest
import torch

from mno_ext.models import derivatives
from surrogate_cases import build


@pytest.mark.parametrize("activation", ["gelu", "silu", "tanh"])
@pytest.mark.parametrize("options", [{"fourier_features": 0}, {"periodic": {1: 0.7}}])
def test_the_closed_form_equals_forward_mode(activation, options, monkeypatch):
    model = build(activation=activation, channels=2, **options).double()
    alpha, u, x = (torch.randn(*shape, dtype=torch.float64) for shape in ((4, 3), (4, 5), (7, 2)))

    def values_and_gradients():
        found = [model.derivative(alpha, u, x, order) for order in ((0, 1), (1, 1), (0, 2))]
        wanted = [x, model.theta, *model.trunk.layers[0].parameters()]
        return found, torch.autograd.grad(torch.stack(found).square().sum(), wanted)

    x.requires_grad_()
    closed = values_and_gradients()
    monkeypatch.setattr(derivatives, "_has_closed_form", lambda *_: False)
    torch.testing.assert_close(closed, values_and_gradients())
