"""Direct calls: an operator that is called outside `trace`, and runs its bodies for real."""
