"""Reports the loops and names of the user's code.

`instrument` compiles calls of `runtime` into a file as it is imported. `watch` makes the same calls
from a trace function, for code that was compiled before the recording began.
"""
