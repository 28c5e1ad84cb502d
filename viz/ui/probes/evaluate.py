"""Evaluates the user's Python over copies of a step's tensors."""

import ast
import builtins
import io
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ....tracer.query import pair_of
from ....tracer.recording import Recording
from ....tracer.store import NONE, Operand, ScopeKind
from ...cursor import Position, Stuck
from ...cursor.moves import forward_of
from ...cursor.scanning import enclosing

_NEED_THE_TERMINAL = ("exit", "quit", "input", "help", "breakpoint")
_LONGEST_REPLY = 20_000


class Reply(NamedTuple):
    text: str
    failed: bool = False
    note: str = ""
    """Where the variables came from that are not this step's own."""


class Evaluator:
    """What the user assigns is kept. At another step, the run's own names win again."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, Position]] = {}

    def evaluate(self, recording: Recording, position: Position, code: str) -> Reply:
        printed = io.StringIO()
        own = {name for name, (_, at) in self._kept.items() if at.step == position.step}
        names = _Names(recording, position, own)
        try:
            tree = ast.fix_missing_locations(names.visit(ast.parse(code.strip(), "<console>")))
            given = {name: value for name, (value, _) in self._kept.items()} | names.tensors
            namespace = _base_namespace(printed) | given
            result = _run(tree, namespace)
            self._kept |= {
                name: (namespace[name], position) for name in names.assigned & namespace.keys()
            }
            if result is not None:
                printed.write(repr(result))
        except Stuck as stuck:
            return Reply(str(stuck), failed=True)
        except BaseException as error:
            return Reply(f"{printed.getvalue()}{type(error).__name__}: {error}", failed=True)
        return Reply(printed.getvalue()[:_LONGEST_REPLY].rstrip(), note=", ".join(names.notes))


def _base_namespace(printed: io.StringIO) -> dict[str, Any]:
    import torch

    def refuse(*_: object) -> NoReturn:
        raise Stuck("That needs the terminal, which the UI has. Esc leaves the console.")

    own = dict.fromkeys(_NEED_THE_TERMINAL, refuse) | {"print": partial(print, file=printed)}
    return {"__builtins__": vars(builtins) | own, "torch": torch, "np": np}


def _run(tree: ast.Module, namespace: dict[str, Any]) -> Any:
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return exec(compile(tree, "<console>", "exec"), namespace)
    exec(compile(ast.Module(tree.body[:-1], []), "<console>", "exec"), namespace)
    return eval(compile(ast.Expression(last.value), "<console>", "eval"), namespace)


class _Names(ast.NodeTransformer):
    """Copies the tensors that the code names: `h`, `h.grad`, `cell.weight`, `inputs`."""

    def __init__(self, recording: Recording, position: Position, shadowed: set[str]) -> None:
        self._recording, self._position, self._shadowed = recording, position, shadowed
        self._step = recording.step(position.step)
        self.tensors: dict[str, Any] = {}
        self.assigned: set[str] = set()
        self.notes: list[str] = []

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        self.assigned.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        return self.visit_Import(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Store):
            self.assigned.add(node.id)
        if node.id not in self._shadowed and not self._bind(node.id):
            operands = {"inputs": self._step.inputs, "outputs": self._step.outputs}.get(node.id)
            if operands is not None:
                self.tensors[node.id] = [self._copy(operand.value, node.id) for operand in operands]
        return node

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        # A state_dict writes layers[0].weight as layers.0.weight.
        path = ast.unparse(node).replace("[", ".").replace("]", "")
        readable = isinstance(node.ctx, ast.Load) and path.partition(".")[0] not in self._shadowed
        if readable and self._bind(path):
            return ast.Name(path, ast.Load())
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self.visit_Attribute(node)

    def _bind(self, name: str) -> bool:
        if name in self.tensors:
            return True
        value = self._find(name)
        if value != NONE:
            self.tensors[name] = self._copy(value, name)
        elif name.endswith(".grad") and (value := self._find(name.removesuffix(".grad"))) != NONE:
            pair = pair_of(self._recording, value, self._step.id)
            found = pair.value == value and pair.gradient != NONE
            self.tensors[name] = self._copy(pair.gradient, name) if found else None
        return name in self.tensors

    def _find(self, name: str) -> int:
        """An operand of this name, or else the latest value that had it when the forward ran."""
        recording, step = self._recording, self._step
        values, operands = recording.tables.values, recording.tables.operands
        if name == "_":
            return self._position.value
        own: Sequence[Operand] = (*step.outputs, *step.inputs)
        for operand in own:
            if recording.text(values.name[operand.value]) == name:
                return operand.value
        if name not in recording.texts:
            # Parameters are named from within their outermost module.
            root, _, rest = name.partition(".")
            return self._find(rest) if rest and self._is_only_root(root) else NONE
        origin = forward_of(recording, step.id)
        now = origin if origin != NONE else step.id
        newest = operands.value[: operands.step.searchsorted(now, "right")].max(initial=NONE)
        named = np.flatnonzero(values.name[: newest + 1] == recording.texts.index(name))
        if not len(named):
            return NONE
        producer = values.producer[named[-1]]
        if producer != NONE:
            self.notes.append(f"{name} is from step {producer}")
        return int(named[-1])

    def _is_only_root(self, name: str) -> bool:
        """With two, `a.weight` and `b.weight` could not be told apart."""
        recording, scopes = self._recording, self._recording.tables.scopes
        modules = np.flatnonzero(scopes.kind == ScopeKind.MODULE)
        around = enclosing(
            recording, scopes.parent[modules], lambda rows: scopes.kind[rows] == ScopeKind.MODULE
        )
        roots = np.unique(scopes.name[modules[around == NONE]]).tolist()
        return list(map(recording.text, roots)) == [name]

    def _copy(self, value: int, name: str) -> Any:
        tensor = self._recording.tensor(value)
        if tensor is None:
            raise Stuck(f"The elements of {name} were not kept.")
        return tensor
