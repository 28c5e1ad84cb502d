"""`trace`: the graph of a whole pure function, with every branch.

Each body is taped the first time that it runs, and its block does the later iterations. A body
that never runs on the example is taped on fake tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .. import observer, torch_private
from ..autodiff.activity import call_activity
from ..autodiff.formulas import depends_on_values
from ..direct.variants import Variant
from ..exceptions import CaptureError, OperatorError, UserSite, user_site
from ..ir.codegen import compiled
from ..ir.control import ControlOp
from ..ir.nodes import Block, Node, Var
from ..ir.printing import to_text
from ..operators.requirements import require_callable
from ..taping import handler
from ..taping.handler import Body
from ..taping.input_names import name_inputs
from ..taping.pytrees import (
    PLAIN,
    Tree,
    argument_names,
    describe,
    function_name,
    is_differentiable,
    requires_grad,
)
from ..taping.rewrite import NestedCall, padded, to_block
from ..taping.tape import GRAD_ON, Captures, Overload, Tape, TapeEntry, TapeWriter, type_of
from .from_fx import FxRunner
from .python_ints import IntsAreImmutable, int_tensor
from .runnable import Graph, Pattern

_READS_VALUES = {"item", "tolist", "numpy"} | {
    f"__{name}__" for name in ("bool", "int", "float", "complex", "index", "array")
}
_NO_VALUES = (
    "trace cannot follow a tensor's value into Python; use cond, while_loop or tensor operators"
)


def trace(fn: Any, *args: Any) -> Graph:
    """The graph of `fn(*args)`, for arguments of the same structure, shapes and dtypes.

    `fn` is a pure function, a module, a `torch.fx.GraphModule` or an `ExportedProgram`. The last
    needs no `args` if it has kept its example inputs.
    """
    if isinstance(fn, torch.export.ExportedProgram):
        if not args and fn.example_inputs:
            args, keywords = fn.example_inputs
            if keywords:
                raise OperatorError("trace", "fn was exported with keyword arguments")
        fn = fn.module()
    require_callable("trace", fn=fn)
    sites: list[UserSite | None] = [None]
    function = FxRunner(fn, sites) if isinstance(fn, fx.GraphModule) else fn

    def find_site() -> UserSite | None:
        return sites[-1] or user_site()

    arguments, leaves = Pattern(tuple(args), "the traced args"), Tree(tuple(args), "").leaves
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    patterns: list[Pattern] = []

    def call(*inputs: Tensor) -> list[Tensor]:
        result = function(*arguments.build(inputs))
        for leaf in torch_private.tree_flatten(result)[0]:
            if not isinstance(leaf, (Tensor, *PLAIN)):
                problem = f"the result holds {describe(leaf)}, which trace cannot look into"
                raise CaptureError(f"{problem}; return a tuple or a dict", find_site())
        patterns.append(Pattern(result, "the result"))
        return patterns[0].tensors(result)

    def names() -> list[str]:
        pairs = zip(argument_names(fn, args), leaves, strict=True)
        return [name for name, leaf in pairs if isinstance(leaf, Tensor)]

    tracer, captures = _Tracer(find_site), Captures()
    with (
        observer.unobserved(),
        handler.handling(tracer),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_private.without_autocast_cache(),
        torch_private.keeping_random_state(tensor.device for tensor in tensors),
        _NoValues(tracer),
        IntsAreImmutable(),
    ):
        block, _ = tracer.block_of(
            Body(call, fn, function_name(fn, "forward"), names), tensors, captures
        )
    return Graph(block, captures.tensors, arguments, patterns[0])


class _Tracer:
    def __init__(self, find_site: Callable[[], UserSite | None]) -> None:
        self.find_site = find_site
        self.writer = TapeWriter(self.find_site, self._before)
        self.on_fakes = False
        self._checking = False
        self._finished: dict[int, Any] = {}
        """What the bodies that have returned took and made, by id."""

    def block_of(
        self, body: Body, inputs: Sequence[Any], captures: Captures
    ) -> tuple[Block, list[Any]]:
        # New leaves tell apart inputs that are one tensor, and show where gradients can flow.
        tape = Tape([_leaf(item, active=True) for item in inputs], captures)
        hooks = torch_private.hooks_registered()
        results = self.writer.watch(tape, lambda: self._tensors(body.call(*tape.items[:])), [])
        taped = to_block(tape, [*map(tape.refer, results)], body.name)
        if not self._finished.keys().isdisjoint(map(id, captures.tensors)):
            problem = (
                "trace needs a pure function, but a tensor is used outside the body that made it"
            )
            raise CaptureError(f"{problem}; return it", self.find_site())
        self._finished.update((id(item), item) for item in tape.items)
        _check_indices([TapeEntry(*entry) for entry in tape.entries])
        Variant(taped, tape, "save").check(tape.by_slot())
        retains = any(getattr(item, "retains_grad", False) for item in tape.items)
        if retains or hooks != torch_private.hooks_registered():
            raise CaptureError("trace cannot hold a hook or retain_grad", self.find_site())
        name_inputs(taped.block, body, tape)
        return taped.block, [_leaf(result, active=False) for result in results]

    def apply(self, operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        tape = self.writer.tape
        fixed = operator.selectors and not isinstance(args[0], Tensor)
        if (
            tape is None
            or fixed
            or not getattr(operator, "length", 1)
            or torch_private.is_transforming()
        ):
            return list(operator.run([body.call for body in bodies], *args))
        args, captures, site = self._tensors(args), Captures(), self.find_site()
        blocks, results = self.writer.watch(None, self._run, [operator, bodies, args, captures])
        operands = [*args, *captures.tensors]
        blocks = [
            padded(block, [*map(type_of, operands[operator.selectors :])]) for block in blocks
        ]
        _check_dtypes(operator, blocks, site)
        node = Node(operator, [], [Var(type_of(result)) for result in results], blocks=blocks)
        needs = tuple(map(requires_grad, operands))
        _, active = call_activity(node, needs)
        results = self.writer.watch(None, lambda: [*map(_leaf, results, active)], [])
        call, references = NestedCall(operator, tuple(blocks)), tuple(map(tape.refer, operands))
        tape.entries.append((call, references, (), GRAD_ON, len(results), site, None))
        tape.add_results(results)
        return results

    def _run(
        self, operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any], captures: Captures
    ) -> tuple[list[Block], Sequence[Any]]:
        first: dict[int, tuple[Block, list[Any]]] = {}

        def run_body(position: int, *inputs: Any) -> Sequence[Any]:
            if position not in first:
                first[position] = self.block_of(bodies[position], inputs, captures)
                if operator.is_loop and not (self.on_fakes or self._checking):
                    self._check_repeats(bodies[position], inputs, captures, first[position][0])
            elif not self.on_fakes:
                block = first[position][0]
                with torch.no_grad(), torch_private.without_autocast():
                    return compiled(block)(*[*inputs, *captures.tensors][: len(block.inputs)])
            return first[position][1]

        results = operator.run([partial(run_body, p) for p in range(len(bodies))], *args)
        for position in sorted({*range(len(bodies))} - first.keys()):
            outer = self.writer, self.on_fakes
            self.writer, self.on_fakes = TapeWriter(self.find_site, self._before), True
            try:
                with torch_private.on_fakes():
                    run_body(position, *args[: operator.carries])
            finally:
                self.writer, self.on_fakes = outer
        return [first[position][0] for position in range(len(bodies))], results

    def _check_repeats(
        self, body: Body, inputs: Sequence[Any], captures: Captures, block: Block
    ) -> None:
        """One block stands for every iteration, so a second run must give the same block."""
        self._checking = True
        try:
            again, _ = self.block_of(body, inputs, captures)
        finally:
            self._checking = False
        if to_text(again) != to_text(block):
            problem = f"trace needs a pure function, but {body.name} changes from call to call"
            raise CaptureError(f"{problem}; make what changes a carry", self.find_site())

    def _tensors(self, items: Sequence[Any]) -> list[Any]:
        """In a graph, a Python int that an operator carries or returns is a tensor."""
        for item in items:
            if not isinstance(item, Tensor | int | None):
                problem = f"an operator in a trace needs a tensor, not {describe(item)}"
                raise CaptureError(problem, self.find_site())
        return [int_tensor(item) if isinstance(item, int) else item for item in items]

    def _before(self, op: Overload, args: Sequence[Any], tape: Tape) -> None:
        name = op.overload.__name__
        if not op.is_item and depends_on_values(op, args):
            raise CaptureError(f"trace cannot hold {name}: it depends on values", self.find_site())
        written = [args[position] for position in op.written if position < len(args)]
        if op.is_batch_norm and args[5]:
            written = args[3:5]
        outer = [*tape.items[: tape.parameters], *tape.captures.tensors]
        for target in written:
            if isinstance(target, Tensor) and (
                id(target) not in tape.slots or any(_share_memory(target, each) for each in outer)
            ):
                problem = f"trace needs a pure function, but {name} writes to an outer tensor"
                raise CaptureError(problem, self.find_site())
        if op.is_literal:
            with torch_private.isolated():
                tape.literals[len(tape.entries)] = args[0].clone()


def _share_memory(tensor: Tensor, other: Any) -> bool:
    storage = torch_private.storage_id
    return isinstance(other, Tensor) and storage(tensor) == storage(other)


def _leaf(item: Any, active: bool) -> Any:
    if not isinstance(item, Tensor):
        return item
    leaf = item.clone() if item.is_inference() else item.detach()
    return leaf.requires_grad_(active and is_differentiable(item))


def _check_dtypes(operator: ControlOp, blocks: Sequence[Block], site: UserSite | None) -> None:
    """A direct call lets a Python int turn into any scalar. In a graph each value has one type."""
    bodies = blocks[operator.tests :]
    rows = [bodies[0].inputs[: operator.carries], *(body.outputs for body in bodies)]
    for one, other in pairwise(rows):
        for a, b in zip(one, other, strict=False):
            if a and b and str(a.type) != str(b.type):
                problem = f"a Python int in {operator.name} is {a.type} here and {b.type} there"
                raise CaptureError(f"{problem}; make it a tensor", site)


def _check_indices(entries: Sequence[TapeEntry]) -> None:
    """A tensor may become a Python number only to be the index in `xs[i]`."""
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        if isinstance(entry.op, Overload) and entry.op.is_item:
            position = following and getattr(following.op, "index_position", None)
            if not (following and position and type(following.args[position]) is int):
                raise CaptureError(_NO_VALUES, entry.site)


class _NoValues(TorchFunctionMode):
    """Some ways to read a value, such as `tolist`, run no operator."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._tracer.writer.tape and getattr(func, "__name__", "") in _READS_VALUES:
            raise CaptureError(_NO_VALUES, self._tracer.find_site())
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            # Autograd refuses before any operator runs: we made these tensors leaves.
            if "leaf Variable" not in str(error):
                raise
            problem = "trace cannot hold a write to an outer tensor or to an operator's result"
            raise CaptureError(f"{problem}; clone it first", self._tracer.find_site()) from None
