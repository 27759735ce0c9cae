"""Jobs that cross several parts of the package, through its top-level names."""

import torch

import mno_ext as mno

SMALL = {"ranks": (4, 4, 12), "width": 24, "depth": 2, "progress": False}


def three_fields(tasks, seed):
    generator = torch.Generator().manual_seed(seed)
    alpha = 1 + torch.rand(tasks, 1, generator=generator)
    u = 1 + torch.rand(tasks, 4, 1, generator=generator)
    x = torch.linspace(0, 1, 16)
    phase = alpha[:, None] * x
    y = torch.stack([1e-6 * u * phase.sin(), u * (-phase).exp(), 1e6 * (u + phase**2)], -1)
    return mno.Dataset(alpha=alpha, u=u, x=x, y=y)


def test_three_channels_of_very_different_size_and_a_residual_after_loading(tmp_path):
    data, test = three_fields(60, seed=0), three_fields(10, seed=1)
    mno.save(mno.fit(data, steps=200, **SMALL), tmp_path / "model.safetensors")
    model = mno.load(tmp_path / "model.safetensors")
    assert (mno.evaluate(model, test).channel_errors.mean(0) < 0.03).all()

    def decay(model, alpha, u, x):
        y_x = model.derivative(alpha, u, x, order=(1,))
        return (y_x + alpha[:, None] * model(alpha, u, x))[..., 1]

    residual = decay(model, test.alpha, test.u[:, 0], test.x)
    assert residual.abs().mean() < 0.1  # y_x itself is near 1
    residual.square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
