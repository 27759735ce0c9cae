"""A network that predicts the coefficients of the training outputs' leading modes."""

from .model import ModalMNO

__all__ = ["ModalMNO"]
