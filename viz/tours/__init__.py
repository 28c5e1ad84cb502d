"""Guided tours, read from plain files and fitted to a recording."""

from .fitting import load_tour
from .written import TourError, TourFile, read_tour

__all__ = ["TourError", "TourFile", "load_tour", "read_tour"]
