"""What verification needs of PyTorch's private API."""

# pyright: reportAttributeAccessIssue=false

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..torch_private import next_sequence_number


def made_since(tensor: torch.Tensor, node_number: int) -> bool:
    """Autograd numbers the nodes that a thread makes in rising order."""
    node = tensor.grad_fn
    return node is not None and node_number <= node._sequence_nr() < next_sequence_number()


def running_pass() -> int:
    """The id of the backward pass that is calling."""
    return torch._C._current_graph_task_id()


def at_end_of_pass(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


@contextmanager
def saved_tensors_hooks_removed() -> Iterator[None]:
    """A checkpoint counts the tensors that are saved beneath it."""
    autograd: Any = torch._C._autograd
    removed = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        removed.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            autograd._push_saved_tensors_default_hooks(*hooks)


def flatten(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree) if isinstance(leaf, torch.Tensor)]


def flatten_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `[0]['c']`."""
    pytree = torch.utils._pytree
    return [(pytree.keystr(path), leaf) for path, leaf in pytree.tree_leaves_with_path(tree)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


def transforms_suspended() -> Any:
    """A context in which `vmap` does not see the operators that run."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()
