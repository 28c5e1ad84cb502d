"""The tracer's one door to PyTorch's private API."""
