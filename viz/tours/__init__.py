"""Guided tours, read from plain files and fitted to a recording."""

from ..errors import TourError
from .fitting import load_tour
from .written import read_tour

__all__ = ["TourError", "load_tour", "read_tour"]
