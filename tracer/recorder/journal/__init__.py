"""The tables of a recording while they grow, and the scopes and stacks that place each step."""
