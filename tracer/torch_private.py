"""The tracer's one door to PyTorch's private API."""

# pyright: reportAttributeAccessIssue=false

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

# Standing in for the control-flow operators


def control_flow_operators() -> list[FunctionType]:
    """The public functions. torch 2.13 has no `switch`."""
    names = ("cond", "switch", "while_loop", "scan", "map", "associative_scan")
    found = (getattr(torch._higher_order_ops, name, None) for name in names)
    return [operator for operator in found if isinstance(operator, FunctionType)]


def is_tracing() -> bool:
    """Whether `make_fx`, `torch.export` or a fake mode is turning the script into a graph."""
    keys = torch._C._TorchDispatchModeKey
    return (
        torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))
    )


def is_transforming() -> bool:
    """Whether `vmap` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


@contextmanager
def dispatch_modes_removed() -> Iterator[list[Any]]:
    """Takes all modes off the stack but PyTorch's tracing ones, and gives them outermost first."""
    stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    modes = [mode for mode in stack if not mode.is_infra_mode()]
    for _ in modes:
        torch.utils._python_dispatch._pop_mode()
    try:
        yield modes
    finally:
        for mode in modes:
            torch.utils._python_dispatch._push_mode(mode)


@contextmanager
def dispatch_modes_added(modes: list[Any]) -> Iterator[None]:
    for mode in modes:
        torch.utils._python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch.utils._python_dispatch._pop_mode()


@contextmanager
def operator_compilation_wrapped(wrapper: Callable[[Any], Any]) -> Iterator[None]:
    """An operator compiles and runs inside a context that gives it Dynamo's backend. `wrapper`
    takes that context and returns the one to use."""
    utils: Any = torch._higher_order_ops.utils
    original = utils.setup_compilation_env
    utils.setup_compilation_env = lambda: wrapper(original())
    try:
        yield
    finally:
        utils.setup_compilation_env = original


def refresh_dynamo_caches() -> None:
    """Dynamo remembers a function's signature, though its code may be swapped, and a module by
    its name, though each script that is run is a new `__main__`."""
    if not (converter := sys.modules.get("torch._dynamo.symbolic_convert")):
        return
    converter._import_module.cache_clear()
    import_module("torch._dynamo.variables.functions")._spec_cache.clear()
    for operator in control_flow_operators():
        namespace = operator.__globals__
        for alias, module in list(namespace.items()):
            if alias.startswith("__import_") and sys.modules.get(module.__name__) is not module:
                del namespace[alias]


def replace_module_call(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """Unlike a new `forward`, this also keeps the module from becoming a scope."""
    vars(module)["_call_impl"] = function


def static_shapes() -> Any:
    """A context in which what Dynamo makes of a call does not depend on the calls before it."""
    return import_module("torch._dynamo.config").patch(automatic_dynamic_shapes=False)


@contextmanager
def as_eager_backend(backend: Any) -> Iterator[None]:
    """Under `vmap`, Dynamo refuses every backend but the one of this name."""
    registry = import_module("torch._dynamo.backends.registry")
    original = registry.lookup_backend("eager")
    registry._COMPILER_FNS["eager"] = backend
    try:
        yield
    finally:
        registry._COMPILER_FNS["eager"] = original


# Verification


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


def overwrite_unnoticed(tensor: torch.Tensor, elements: torch.Tensor, version: int) -> None:
    tensor.data.copy_(elements)
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def flatten(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def flatten_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `[0]['c']`."""
    pytree = torch.utils._pytree
    return [(pytree.keystr(path), leaf) for path, leaf in pytree.tree_leaves_with_path(tree)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


class QuietDispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def transforms_suspended() -> Any:
    """A context in which `vmap` does not see the operators that run."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is one of a batch of cotangents, as with `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


# Recording

ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
"""The last Python frame before autograd's engine."""
CHECKPOINT_FILE = os.path.join(os.path.dirname(torch.__file__), "utils", "checkpoint.py")
FunctionMeta = torch.autograd.function.FunctionMeta
FunctionNode = torch.autograd.function.BackwardCFunction
AccumulateGrad: type = torch._C._functions.AccumulateGrad  # pyright: ignore[reportAttributeAccessIssue]
ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")
HOOK_ENTRY = (torch.autograd.Function, "_register_hook")
"""Called by every node's `register_hook` and `register_prehook`, with its table of such hooks if
it has one, and the hook. It returns the table, and what the caller gets."""
SAVING_HOOKS_ENTRY = (torch._C._autograd, "_push_saved_tensors_default_hooks")
FUNC_GRAD_ENTRY = (torch._C._autograd, "_saved_tensors_hooks_disable")
"""Called whenever `in_func_grad` is about to become true."""
MODULE_ENTRY = (torch.nn.Module, "_call_impl")
JIT_TRACE_ENTRIES = [
    (torch._C, "_create_function_from_trace"),
    (torch._C, "_create_function_from_trace_with_dict"),
    (torch._C, "_create_graph_by_tracing"),
    (torch._C.ScriptModule, "_create_method_from_trace"),
    (torch._C.ScriptModule, "_create_method_from_trace_with_dict"),
]

past_overrides = torch._C.DisableTorchFunction
"""Outside a mode's handler, even reading a shape would run the user's `__torch_function__`."""
impl_address: Callable[[torch.Tensor], int] = attrgetter("_cdata")
view_base: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # pyright: ignore[reportAttributeAccessIssue]
running_node: Callable[[], Any] = torch._C._current_autograd_node
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
_Key = torch._C.DispatchKey
_ABOVE_MODES = (
    torch._C._dispatch_keyset_full() - torch._C._dispatch_keyset_full_after(_Key.Python)
).remove(_Key.Python)
_LAZY_SIGNS = (_Key.Conjugate, _Key.Negative)


@contextmanager
def unobserved() -> Iterator[None]:
    """Operators go straight to their kernels: past modes, autograd, autocast and transforms."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._ExcludeDispatchKeyGuard(_ABOVE_MODES),
        lazy_signs_resolved(),
    ):
        yield


@contextmanager
def lazy_signs_resolved() -> Iterator[None]:
    """A mode turns off the step that applies `conj` and `neg` views, which kernels rely on."""
    guard: Any = torch._C._SetExcludeDispatchKeyGuard
    with guard(_LAZY_SIGNS[0], False), guard(_LAZY_SIGNS[1], False):
        yield


@contextmanager
def jit_tracing_suspended() -> Iterator[None]:
    """Under `torch.jit.trace`, a shape is made of tensors, and reading it adds to the graph."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


@contextmanager
def without_rules(mode_class: type) -> Iterator[None]:
    """For every operator, PyTorch searches a registry for a rule that overrides the mode. Its C++
    holds on to the function that searches, so only that function's code can be replaced."""
    find: Any = import_module("torch._library.simple_registry").find_torch_dispatch_rule
    code, defaults = find.__code__, find.__defaults__
    original = FunctionType(code, find.__globals__, argdefs=defaults)

    def find_for_others(op: Any, torch_dispatch_class: type, ours: type, original: Any) -> Any:
        return None if torch_dispatch_class is ours else original(op, torch_dispatch_class)

    find.__defaults__ = (mode_class, original)
    find.__code__ = find_for_others.__code__
    try:
        yield
    finally:
        find.__code__ = code
        find.__defaults__ = defaults


def versions_counted() -> Any:
    """Under a mode, the operators that an operator calls would not bump version counters."""
    return torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False)


def came_through_autograd() -> bool:
    """In a mode's handler, false for the `detach` with which autograd saves a tensor."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.ADInplaceOrView)


def set_mode_installed(mode: Any, installed: bool) -> None:
    """Puts a mode beneath all others, or takes it out from wherever it is."""
    with dispatch_modes_removed() as modes:
        modes[:] = [mode] * installed + [other for other in modes if other is not mode]


@contextmanager
def scriptable_as(function: Callable[..., Any], operator: str) -> Iterator[None]:
    """TorchScript takes a wrapper for the operator that it wraps."""
    table = torch.jit._builtins._get_builtin_table()
    table[id(function)] = operator
    try:
        yield
    finally:
        del table[id(function)]


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that has its own `__torch_dispatch__`, and so its own idea of memory."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_leaf(tensor: torch.Tensor) -> bool:
    """Unlike `Tensor.is_leaf`, never rebuilds a view's history, nor counts a `no_grad` view."""
    return ((base := tensor._base) is None or not base.requires_grad) and tensor.is_leaf


def has_hooks(tensor: torch.Tensor) -> bool:
    with past_overrides():
        return bool(tensor._backward_hooks)


def version_of(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # Made in inference mode.
        return 0


def is_only_owner(storage: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) == 1


def swap_patches(let_go: Callable[[], None]) -> list[tuple[Any, str, Any]]:
    """`swap_tensors` refuses a tensor that has a weak reference. With these attributes in place it
    calls `let_go` before it looks, and again before it swaps, under whatever name it is called."""

    def after_letting_go(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            let_go()
            return function(*args)

        return call

    references = SimpleNamespace(getweakrefs=after_letting_go(weakref.getweakrefs))
    swap = after_letting_go(torch._C._swap_tensor_impl)
    return [(torch.utils, "weakref", references), (torch._C, "_swap_tensor_impl", swap)]


def is_control_signal(error: BaseException) -> bool:
    """Whether the exception is a way of leaving, and no failure."""
    return isinstance(error, StopIteration) or type(error).__name__ == "_StopRecomputationError"


def in_function_forward() -> bool:
    return not torch._C._is_fwd_grad_enabled()


def in_func_grad() -> bool:
    """A mode's handler sees no transforms, but `torch.func.grad` and `vjp` forbid these hooks."""
    return not torch._C._autograd._saved_tensors_hooks_is_enabled()


def function_class(node: Any) -> type:
    return node._forward_cls


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """What a node saved. Reading its `_saved_*` would check versions and rerun checkpoints."""
    tensors = []
    for name in SAVED_ATTRIBUTES[type(node)]:
        saved = getattr(node, name)
        for slot in saved if type(saved) is tuple else (saved,):
            if isinstance(data := slot.data, torch._C.TensorBase):
                tensors.append(data)
    return tensors


class _SavedAttributes(dict[type, list[str]]):
    def __missing__(self, node_type: type) -> list[str]:
        self[node_type] = [name for name in dir(node_type) if name.startswith("_raw_saved_")]
        return self[node_type]


SAVED_ATTRIBUTES = _SavedAttributes()
"""By the type of a node."""


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The module's live tables of parameters and of buffers. TorchScript's cannot be iterated."""
    return vars(module).get("_parameters", {}), vars(module).get("_buffers", {})


def is_initialised(module: torch.nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_forward_hooks" in vars(module)


def child_modules(module: torch.nn.Module) -> dict[str, Any]:
    """Empty until its `__init__` has run. `named_children` hashes, which a dataclass forbids."""
    return vars(module).get("_modules", {})


def schema_of(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


def takes_numbers_for_tensors(name: str) -> bool:
    return torch._C._should_allow_numbers_as_tensors(name)


_METHODS = """
    add_.Tensor clone detach div_.Tensor exp mm mul_.Tensor neg permute relu relu_ select.int
    sigmoid sigmoid_ sub_.Tensor sum.dim_IntList t tanh tanh_ transpose.int unsafe_split.Tensor
    unsqueeze view
"""
_FUNCTIONS = "add.Tensor addmm bmm cat div.Tensor mul.Tensor sub.Tensor"
"""The first argument of some may be a number."""
BINDINGS: dict[str, Callable[..., Any]] = {
    f"aten.{name}.{overload or 'default'}": getattr(owner, name)
    for owner, names in ((torch._C.TensorBase, _METHODS), (torch._C._VariableFunctions, _FUNCTIONS))
    for name, _, overload in (entry.partition(".") for entry in names.split())
}
"""Common operators whose bindings take the same arguments, and are quicker than their own calls."""


def fastest_call(operator: Any) -> Callable[..., Any]:
    if type(operator) is not torch._ops.OpOverload:
        return operator
    return BINDINGS.get(str(operator), operator._op)


def rank_in(argument: Any) -> int | None:
    """This process's rank, if a collective's argument is its group."""
    is_boxed = type(argument) is torch.ScriptObject
    if is_boxed and argument._type().qualified_name().endswith(".c10d.ProcessGroup"):
        return torch.distributed.ProcessGroup.unbox(argument).rank()
    return None
