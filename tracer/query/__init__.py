"""Answers each question about a run, once."""

from .carries import carries

__all__ = ["carries"]
