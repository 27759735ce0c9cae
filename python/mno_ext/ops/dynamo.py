"""Keeps Dynamo out of the stages; `stages.py` imports this when it is first compiled.

Tracing into the autograd functions would fix the choice that their backward makes between the
kernels and the reference, and give wrong higher derivatives.
"""

import torch

from . import spectral, stages

torch.compiler.allow_in_graph([stages._samples, stages._points, spectral._layers])
