"""Runs a graph of `make_fx` or `torch.export` node by node, so that `trace` can tape it. Core's
operators take the place of PyTorch's."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private
from ..exceptions import CaptureError, UserSite
from ..ir.nodes import Function
from ..operators.associative_scan import associative_scan
from ..operators.cond import cond
from ..operators.map import map as map_slices
from ..operators.scan import scan
from ..operators.switch import switch
from ..operators.while_loop import while_loop
from ..torch_private import aten


class FxRunner(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, sites: list[UserSite | None]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.sites = sites
        """The user's line for each node that is running, innermost last."""
        self.__name__ = "body"

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    def run_node(self, n: fx.Node) -> Any:
        places = re.findall(r'File "(.*)", line (\d+)', n.meta.get("stack_trace") or "")
        users = [UserSite(file, int(line)) for file, line in places if not _is_torchs(file)]
        self.sites.append(users[-1] if users else self.sites[-1])
        try:
            return super().run_node(n)
        finally:
            self.sites.pop()

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, fx.GraphModule):
            found = FxRunner(found, self.sites)
            found.__name__ = target
        return found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch_private.HigherOrderOperator):
            if target.name() not in _OPERATORS:
                raise CaptureError(f"trace cannot hold PyTorch's {target.name()}", self.sites[-1])
            return _OPERATORS[target.name()](*args)
        # An integer that is read from a tensor stays one, and checks of its range are dropped.
        if target in (aten.item.default, torch_private.ITEM):
            return args[0].reshape(())
        if target in torch_private.RANGE_CHECKS:
            return None
        if target is aten.lift_fresh_copy.default:
            return args[0].clone()
        return super().call_function(target, args, kwargs)


def _is_torchs(file: str) -> bool:
    return file.startswith((*torch.__path__, "<eval_with_key>"))


def _named(body: Function, step: Function) -> Function:
    step.__name__ = body.__name__
    return step


def _while_loop(test: Function, body: Function, carries: Any, extra: Sequence[Any]) -> Any:
    cond_fn = _named(test, lambda *args: test(*args, *extra))
    return while_loop(cond_fn, _named(body, lambda *args: body(*args, *extra)), tuple(carries))


def _scan(body: Function, init: Any, xs: Any, extra: Sequence[Any]) -> list[Any]:
    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        results = tuple(body(*carry, *x, *extra))
        return results[: len(init)], results[len(init) :]

    carries, ys = scan(_named(body, step), tuple(init), tuple(xs))
    return [*carries, *ys]


def _map(body: Function, xs: Any, extra: Sequence[Any]) -> Any:
    return map_slices(_named(body, lambda x: body(*x, *extra)), tuple(xs))


def _associative_scan(body: Function, xs: Any, extra: Sequence[Any]) -> Any:
    return associative_scan(lambda a, b: tuple(body(*a, *b, *extra)), tuple(xs), 0)


def _with_grad(enabled: bool, body: Function, *args: Tensor) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*args)


def _with_autocast(
    device: str, dtype: Any, on: bool, _cache: Any, body: Function, *args: Any
) -> Any:
    with torch.autocast(device, dtype, on, cache_enabled=False):
        return body(*args)


_OPERATORS: dict[str, Function] = {
    "cond": cond,
    "switch": switch,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
    "wrap_with_set_grad_enabled": _with_grad,
    "wrap_with_autocast": _with_autocast,
}
