"""The architecture for inputs that lie on the output's grid."""

from .model import SpectralMNO, spectral_part

__all__ = ["SpectralMNO", "spectral_part"]
