"""Keeps and measures the elements of tensors."""
