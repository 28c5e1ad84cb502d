"""Runs the user's code under the recorder: a whole script, or a `with record()` block."""

from .errors import LaunchError
from .script import record_script, run_script

__all__ = ["LaunchError", "record_script", "run_script"]
