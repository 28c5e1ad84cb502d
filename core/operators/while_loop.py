"""`while_loop`: a loop of unknown length. Its backward is a `while_loop` that empties a stack.

# forward                                  # backward
while test(carry, w):                      while stack:
    carry, frame = f(carry, w)                 d_carry, d = df(d_carry, stack.pop(), w)
    stack.push(frame)                          d_w += d
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..direct.calls import apply
from ..ir.builder import Builder, cotangents_of, with_captures
from ..ir.control import ControlOp, Reversal
from ..ir.nodes import Block, Function, Node, Var
from ..ir.ops import COPY_STACK, NEW_STACK, NOT_EMPTY, POP, PUSH
from ..taping.handler import Body
from ..taping.pytrees import NUMBERS, Tree, argument_names, function_name
from .requirements import require_callable, require_scalar, require_sequence


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]
) -> tuple[Any, ...]:
    """Runs `carries = body_fn(*carries)` while `cond_fn(*carries)` holds, and returns them."""
    require_callable("while_loop", cond_fn=cond_fn, body_fn=body_fn)
    require_sequence("while_loop", "carried_inputs", carried_inputs)
    carries = Tree(tuple(carried_inputs), "carried_inputs")

    def test(*flat: Any) -> list[Any]:
        return [require_scalar("while_loop", "cond_fn's result", cond_fn(*carries.build(flat)))]

    def body(*flat: Any) -> list[Any]:
        result = body_fn(*carries.build(flat))
        result = (result,) if isinstance(result, (Tensor, *NUMBERS)) else result
        return carries.match(result, "while_loop", "body_fn's result")

    def parameters() -> list[str]:
        return argument_names(body_fn, carried_inputs)

    bodies = [
        Body(test, cond_fn, function_name(cond_fn, "test"), parameters),
        Body(body, body_fn, function_name(body_fn, "body"), parameters),
    ]
    return carries.build(apply(WhileLoop(carries=len(carries.leaves)), bodies, carries.leaves))


@dataclass(frozen=True, kw_only=True)
class WhileLoop(ControlOp):
    name = "while_loop"
    tests = 1

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        test, body = blocks
        carries, _, captures = self.split(args)
        while test(*carries, *captures)[0]:
            carries = body(*carries, *captures)
        return carries

    def backward(self, builder: Builder, call: Reversal) -> list[Var]:
        def stacks() -> list[Var]:
            return [replace(tape) for tape in call.residuals]

        test, body = Builder("d_test"), Builder("d_body")
        d_carries, _, frames = call.per_iteration()
        sums = cotangents_of(call.inputs.captures)
        test.take([*d_carries, *sums])
        go_on = test.emit(NOT_EMPTY, test.take(stacks())[:1], [Var("bool", "go_on")])

        body.take([*d_carries, *sums])
        rests = stacks()
        for stack, rest, frame in zip(body.take(stacks()), rests, frames, strict=True):
            body.emit(POP, [stack], [rest, frame])
        d = call.pull_back(body, frames, d_carries, sums)
        blocks, captures = with_captures(
            test.finish(go_on), body.finish([*d.carries, *d.captures, *rests])
        )

        # A retained graph's backward may run again, so it empties a copy.
        copies = [builder.emit(COPY_STACK, [tape], [replace(tape)])[0] for tape in call.residuals]
        init = [*call.d_carries, *[None] * len(sums), *copies]
        gradients = cotangents_of([*call.arguments.carries, *call.arguments.captures])
        builder.emit(WhileLoop(carries=len(init)), [*init, *captures], gradients + stacks(), blocks)
        return gradients

    def saving(self, builder: Builder, node: Node, bodies: Sequence[Block]) -> Var:
        """The stack is one more carry."""
        empty, stack, pushed, full = (Var("stack", "stack") for _ in range(4))

        def with_stack(items: Sequence[Any], stack: Var) -> list[Any]:
            return [*items[: self.carries], stack, *items[self.carries :]]

        test, (body,) = node.blocks[0], bodies
        *outputs, frame = body.outputs
        nodes = [*body.nodes, Node(PUSH, [stack, frame], [pushed])]
        blocks = [
            replace(test, inputs=with_stack(test.inputs, replace(stack))),
            Block(body.name, with_stack(body.inputs, stack), nodes, [*outputs, pushed], body.note),
        ]
        builder.emit(NEW_STACK, [], [empty])
        loop = WhileLoop(carries=self.carries + 1)
        args, results = with_stack(node.args, empty), [*node.outputs, full]
        builder.nodes.append(replace(node, op=loop, args=args, outputs=results, blocks=blocks))
        return full
