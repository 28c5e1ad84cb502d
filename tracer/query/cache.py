"""The one cache. It lies on the recording, so that both are freed together."""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from ..store import Store

Question = TypeVar("Question", bound=Callable[..., Any])

_MOST_ANSWERS = 256


def cached(question: Question) -> Question:
    """Keeps the latest answers of a function of a recording and hashable arguments."""

    @wraps(question)
    def ask(recording: Store, *arguments: Any) -> Any:
        answers = recording.answers.setdefault(question, OrderedDict())
        # Taken out and put back, which is safe while the UI's threads ask at once.
        try:
            answer = answers.pop(arguments)
        except KeyError:
            answer = question(recording, *arguments)
        answers[arguments] = answer
        if len(answers) > _MOST_ANSWERS:
            answers.popitem(last=False)
        return answer

    return cast(Question, ask)
