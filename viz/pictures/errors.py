"""What can go wrong in an export."""


class ExportError(Exception):
    """The export cannot be done as it was asked for. The message is one line for the user."""
