"""Leaves that never get the gradient that they are owed."""
