"""The one cache. It lies on the recording, so that both are freed together."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from ..store import Store

Question = TypeVar("Question", bound=Callable[..., Any])

_MOST_ANSWERS = 256
_UNKNOWN = object()


def cached(question: Question) -> Question:
    """Keeps the latest answers of a function of a recording and hashable arguments."""

    @wraps(question)
    def ask(recording: Store, *arguments: Any) -> Any:
        answers = recording.answers[question]
        # Taken out and put back, which is safe while the UI's threads ask at once.
        if (answer := answers.pop(arguments, _UNKNOWN)) is _UNKNOWN:
            answer = question(recording, *arguments)
        answers[arguments] = answer
        if len(answers) > _MOST_ANSWERS:
            answers.popitem(last=False)
        return answer

    return cast(Question, ask)
