"""Watches what never reaches the tap: modules, Functions, Python loops, core's operators."""
