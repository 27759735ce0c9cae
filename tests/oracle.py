"""Compares a model on the kernels with its float64 reference."""

import copy

import torch

import mno_ext as mno


def lively(model):
    """Give every layer unit gain. A new model's outputs are small, which would hide errors."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, 1.3 / module.in_features**0.5)
                module.bias.normal_(0, 0.3)
        model.trunk.layers[-1].weight /= model.factors[2] ** 0.5
    return model


def results(model, inputs, given, mask, *, x_gradient=True, **options):
    """The output, the loss against `given`, and the gradients of both, by name."""
    like = next(model.parameters())
    inputs = [None if t is None else t.to(like, copy=True).requires_grad_() for t in inputs]
    inputs[2].requires_grad_(x_gradient)
    given = given.to(like, copy=True).requires_grad_()
    mask = None if mask is None else mask.to(like.device)
    leaves = dict(zip(("alpha", "u", "x"), inputs, strict=True)) | dict(model.named_parameters())
    leaves = {name: t for name, t in leaves.items() if t is not None and t.requires_grad}
    y = model(*inputs, mask=mask, **options)
    loss = model(*inputs, target=given, mask=mask, **options)
    found = {"y": y, "loss": loss}
    of_y = torch.autograd.grad(y, list(leaves.values()), given.detach())
    *of_loss, found["dloss/dtarget"] = torch.autograd.grad(loss, [*leaves.values(), given])
    for name, first, second in zip(leaves, of_y, of_loss, strict=True):
        found |= {f"dy/d{name}": first, f"dloss/d{name}": second}
    return {name: t.detach().cpu().double() for name, t in found.items()}


def expected(model, *arguments, **options):
    with mno.backend("reference"):
        return results(copy.deepcopy(model).double(), *arguments, **options)


def assert_matches(machine, model, inputs, mask=None, **options):
    with mno.backend("reference"):
        y = model(*inputs).detach()
    # Of one sign and far from y, so that gradients do not cancel down to their rounding errors.
    given = 2 * y.abs() + 1 + torch.rand_like(y)
    truth = expected(model, inputs, given, mask, **options)
    found = results(copy.deepcopy(model).to(machine.device), inputs, given, mask, **options)
    errors = {
        name: float((found[name] - t).norm() / t.norm().clamp(min=1e-30))
        for name, t in truth.items()
    }
    wrong = {name: error for name, error in errors.items() if not error <= machine.tolerance}
    assert not wrong, wrong


def sample(model, alpha=(2, 1), u=(2, 3), x=(), points=37):
    """Random alpha, u and x with the given leading axes."""
    return (
        torch.randn(*alpha, model.alpha_dim) if model.alpha_dim else None,
        torch.randn(*u, model.u_dim) if model.u_dim else None,
        torch.rand(*x, points, model.x_dim) * 2 - 1,
    )
