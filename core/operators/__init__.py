"""The six control-flow operators. Each module has the same parts, in this order:

1. A docstring with the plain Python of the forward and of the backward, side by side.
2. The function that users call. It checks its arguments, wraps the user's functions to take and
   return flat lists, and hands them to `apply`.
3. The `ControlOp`. Its `run` is the forward, and its `backward` writes the backward.
4. Helpers, if it has any.
"""
