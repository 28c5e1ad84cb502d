"""Sends a call of an operator to whoever handles it: `trace`, or the direct route."""

from contextlib import contextmanager, nullcontext, ExitStack

from . import observer, torch_private
from .trees import function_name


def apply(operator, bodies, args):
    watcher = observer.current()
    if watcher is None:
        return list(operator.run([body.call for body in bodies], *args))
    trips = [0]

    def watched(position, body):
        if position < operator.tests:
            return body.call
        names = body.parameters() if operator.is_loop else [function_name(b.source) for b in bodies]

        def call(*inputs):
            index = trips[0] if operator.is_loop else position
            trips[0] += 1
            with operator.scope(watcher, index, names, inputs) or nullcontext():
                return body.call(*inputs)

        return call

    with watcher.call(operator.name) if operator.is_call else nullcontext() as mark:
        results = operator.run([watched(*item) for item in enumerate(bodies)], *args)
        if operator.is_call:
            watcher.report(mark, observer.CallReport("autograd", "it was not captured"))
    return list(results)


@contextmanager
def shapes_only():
    watcher = observer.current()
    with watcher.hidden() if watcher else nullcontext(), observer.observing(None):
        with torch_private.on_fakes():
            yield
