"""Guided tours, read from plain files and fitted to a recording."""

from .file import TourError, TourFile, read_tour
from .fitting import load_tour

__all__ = ["TourError", "TourFile", "load_tour", "read_tour"]
