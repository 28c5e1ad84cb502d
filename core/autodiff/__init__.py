"""Reverse-mode differentiation of a block. Begin with `reverse.py`."""
