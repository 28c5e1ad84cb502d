"""Makes a step of every operator that reaches the tap."""
