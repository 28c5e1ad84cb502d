"""Watches PyTorch run, and writes down what it did. `Options` alone does not import torch."""

from .options import Options

__all__ = ["Options"]
