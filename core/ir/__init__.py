"""Graphs: what they are made of, and how they are built, printed, saved and run."""
