"""Checks custom Functions against finite differences, and core against PyTorch's operators."""
