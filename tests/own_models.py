"""What a user might write, with the documented interface alone."""

import torch
from torch import nn

import mno_ext as mno


class Modulated(mno.Surrogate):
    """A network of x whose hidden units are scaled and shifted by alpha and u. It has no theta."""

    def __init__(self, alpha_dim, u_dim, x_dim, channels=None, clip=None, width=24, gain=1.0):
        super().__init__(alpha_dim, u_dim, x_dim, channels, clip)
        self.width, self.gain = width, gain
        inputs = (alpha_dim or 0) + (u_dim or 0)
        self.encoder = nn.Sequential(
            nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, 2 * width)
        )
        self.first, self.second = nn.Linear(x_dim, width), nn.Linear(width, width)
        self.last = nn.Linear(width, channels or 1)

    def compute(self, alpha, u, x):
        rows = torch.cat([each for each in (alpha, u) if each is not None], -1)
        scale, shift = self.encoder(rows)[:, None].chunk(2, -1)
        hidden = self.second(torch.tanh(self.gain * self.first(x)))
        return self.last(torch.tanh(hidden) * scale + shift)


class Blend(mno.Wrapper):
    """A weighted mean of two models, whose weight is learned."""

    def __init__(self, members):
        super().__init__(members)
        self.logit = nn.Parameter(torch.zeros(()))

    def compute(self, alpha, u, x):
        first, second = (member(alpha, u, x) for member in self.members)
        return second + self.logit.sigmoid() * (first - second)
