"""Why a verification ends without comparing anything."""


class UnverifiableError(Exception):
    """Its message says why nothing could be decided."""


class NoSafeWayError(UnverifiableError):
    """Only the script's own process could run the call again."""


class RefusalError(Exception):
    """PyTorch's own operator raised."""

    def __init__(self, cause: Exception) -> None:
        super().__init__()
        self.cause = cause
