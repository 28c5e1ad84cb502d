"""`trace` and `differentiate`: the graph of a whole function, and its derivative."""
