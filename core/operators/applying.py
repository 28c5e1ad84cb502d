"""Sends a call of an operator to whoever handles it, or else starts a direct call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .. import observer, torch_private
from ..direct.outermost import Session
from ..direct.terms import take_terms
from ..ir.control import Operator
from ..taping import handler
from ..taping.handler import Body


def apply(operator: Operator, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
    if outer := handler.current():
        return outer.apply(operator, bodies, args)
    terms = take_terms()
    reason = torch_private.why_autograd_must_differentiate() or (terms.reason if terms else "")
    session = Session(
        observer.current(), reason if torch.is_grad_enabled() else "gradients are off", terms
    )
    with handler.handling(session):
        return session.outermost(operator, bodies, args)


@contextmanager
def shapes_only() -> Iterator[None]:
    """What runs inside gives shapes and no values, and is in no graph and no recording."""
    with observer.unobserved(), handler.handling(None), torch.no_grad(), torch_private.on_fakes():
        yield
