"""Labelled images for the shipped tasks. Nothing is read until a split is asked for."""

from tasks.datasets.base import Images
from tasks.datasets.digits import Digits
from tasks.datasets.fashion_mnist import FashionMnist

__all__ = ["Digits", "FashionMnist", "Images"]
