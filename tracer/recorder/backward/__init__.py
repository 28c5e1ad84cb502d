"""Follows autograd's engine through each backward pass."""
