"""The six control-flow operators, one module each."""
