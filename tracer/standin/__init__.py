"""Stands in for PyTorch's control-flow operators while a script is recorded."""
