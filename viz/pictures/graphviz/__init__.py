"""Lays out and paints with Graphviz. It knows nothing of recordings."""
