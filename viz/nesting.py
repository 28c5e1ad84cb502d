"""The limit on the depth of scopes, for the outputs that repeat at each scope all around it."""

from ..tracer import query
from ..tracer.recording import Recording
from .errors import UsageError

_DEEPEST = 500


def refuse_if_too_deep(recording: Recording, error: type[UsageError] = UsageError) -> None:
    if query.nests_deeper_than(recording, _DEEPEST):
        raise error(
            f"the run's scopes nest more than {_DEEPEST} deep, the limit for `show` and `export`; "
            "`check` has none"
        )
