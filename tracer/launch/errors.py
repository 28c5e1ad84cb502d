class LaunchError(Exception):
    """The script could not be started. The message is one line that names the cause."""
