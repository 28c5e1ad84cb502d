"""Checks custom Functions against finite differences, and core against PyTorch's operators."""

from .verifier import Verifier

__all__ = ["Verifier"]
