"""Core's one door to PyTorch's private API."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils.hooks import RemovableHandle

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

_C: Any = torch._C
aten: Any = torch.ops.aten

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten

push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
pop_mode: Callable[[None], Any] = _C._pop_torch_dispatch_stack
without_autocast: Callable[[], Any] = _C._DisableAutocast
without_torch_function: Callable[[], Any] = _C.DisableTorchFunction
beneath_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd
"""With gradients off, this saves each operator the visit to its autograd kernel."""
forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
backward_pass_id: Callable[[], int] = _C._current_graph_task_id
saved_tensors_hooks: Callable[[], Any] = partial(
    _C._autograd._top_saved_tensors_default_hooks, True
)

_TRACING_MODES = _C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY

ITEM: OpOverload = aten._local_scalar_dense.default
UNSAFE_VIEW: OpOverload = aten._unsafe_view.default
RESHAPE_ALIAS: OpOverload = aten._reshape_alias.default
RANGE_CHECKS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init_subclass__(cls) -> None:
        """`torch.compile` in a body must not compile the handler, nor what it calls."""
        frames = _C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use imports Dynamo, which takes over a second


def leaf_paths(tree: Any) -> list[str]:
    """How each leaf is reached: `[0]`, `['c']`, `.field`."""
    return [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree)[0]]


def schema(overload: OpOverload) -> Any:
    return overload._schema


def kernel(overload: OpOverload) -> Callable[..., Any]:
    """Calls the operator without a Python frame in between."""
    return overload._op


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # a tensor from inference mode has none
        return -1


def storage_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor)


def hooks_registered() -> int:
    """Grows with each hook. Asking tensors would miss one that was hooked and then written to."""
    return RemovableHandle.next_id


def held_by_torch(tensor: Tensor) -> bool:
    """Whether C++ holds the tensor, which adds one to its Python reference count."""
    return _C.TensorBase._use_count(tensor) > 1


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)  # pyright: ignore


def is_transforming() -> bool:
    """Whether `vmap` or another transform of `torch.func` is running."""
    return _C._are_functorch_transforms_active()


def is_batched(item: Any) -> bool:
    """Whether `vmap` maps over the tensor, maybe beneath another transform's wrapper."""
    functorch = _C._functorch
    while isinstance(item, Tensor) and functorch.is_functorch_wrapped_tensor(item):
        if functorch.is_batchedtensor(item):
            return True
        item = functorch.get_unwrapped(item)
    return False


def why_autograd_must_differentiate() -> str:
    """The feature in use, if any, that has to see each operator's own autograd node."""
    if is_transforming():
        return "it runs under a transform of torch.func"
    if torch.compiler.is_compiling() or any(map(_C._get_dispatch_mode, _TRACING_MODES)):
        return "it runs under PyTorch's own tracing"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    if saved_tensors_hooks():
        return "it runs under hooks for saved tensors"
    return ""


def run_backward(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` with `create_graph`, less the checks that import SymPy."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        tuple(outputs), tuple(cotangents), True, True, tuple(inputs), True, accumulate_grad=False
    )


def saved_unchecked(context: Any) -> list[Tensor]:
    """What a Function saved, even if it was edited since. It raises if they were freed."""
    return [saved.data for saved in context._raw_saved_tensors]


@contextmanager
def isolated() -> Iterator[None]:
    """Plain eager PyTorch, whatever modes, transforms and hooks the caller runs under."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with ExitStack() as stack:
        stack.enter_context(_python_dispatch._disable_current_modes())
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(without_torch_function())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(without_autocast())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(forward_ad._set_fwd_grad_enabled(True))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        remove_saved_tensors_hooks(stack)
        yield


def remove_saved_tensors_hooks(undo: ExitStack) -> None:
    while hooks := saved_tensors_hooks():
        _C._autograd._pop_saved_tensors_default_hooks()
        undo.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)


@contextmanager
def keeping_random_state(devices: Iterable[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in {device for device in devices if device.type not in ("cpu", "meta")}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """A cached cast would be made in one iteration and read in all the others."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


class _ItemsAreZero(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is ITEM:
            return False if args[0].dtype is torch.bool else 0
        return func(*args, **(kwargs or {}))


@contextmanager
def on_fakes(zero_items: bool = True) -> Iterator[None]:
    """Operators give shapes and no values, and write to nothing real."""
    from torch._subclasses import FakeTensorMode

    with (
        _python_dispatch._disable_current_modes(),
        without_autocast_cache(),
        FakeTensorMode(allow_non_fake_inputs=True),
        _ItemsAreZero() if zero_items else nullcontext(),
    ):
        yield
