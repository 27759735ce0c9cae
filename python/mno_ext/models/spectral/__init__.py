"""The architecture for inputs that lie on the output's grid."""

from .model import SpectralMNO
from .model import spectral_part as spectral_part

__all__ = ["SpectralMNO"]
