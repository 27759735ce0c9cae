"""The stages and layers that the models are made of, on native kernels or in plain torch.

Shapes use the same letters throughout. Samples come in G groups, in each of which T tasks meet I
inputs. P, H and N are the ranks of l, b and tau. There are J points and C channels, and W is the
width of the trunk's last hidden layer.
"""

from .choice import backend
from .libraries import describe
from .native import matmul
from .spectral import spectral_layers
from .stages import point_stage, sample_stage

__all__ = ["backend", "describe", "matmul", "point_stage", "sample_stage", "spectral_layers"]
