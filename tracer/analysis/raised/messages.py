"""Tells PyTorch's errors apart. Each text is one that only the check named above it raises."""

import re
from enum import Enum


class TorchError(Enum):
    # check_inplace
    WRITES_TO_LEAF = r"a leaf Variable that requires grad (is being|has been) used in an in-place"
    # handle_view_on_rebase
    WRITES_TO_VIEW = r"Output \d+ of \S+ is a view and (is being|its base or another view)"
    # run_backward, for an output and for an input
    LOSS_HAS_NO_GRAPH = r"element \d+ of tensors does not require grad and does not have a grad_fn"
    INPUT_NEEDS_NO_GRAD = r"(differentiated Tensors|of the input tensors) does not require grad"
    # retain_grad, which backward(inputs=...) calls too
    RETAINS_NO_GRAD = r"can't retain_grad on Tensor that has requires_grad=False"
    INPUT_UNUSED = r"appears to not have been used in the graph\. Set allow_unused=True"
    # _make_grads
    LOSS_NOT_SCALAR = r"grad can be implicitly created only for scalar outputs"
    # SavedVariable::unpack
    SAVED_OVERWRITTEN = r"needed for gradient computation has been modified by an inplace operation"
    GRAPH_FREED = r"Trying to backward through the graph a second time"
    # tensor_to_numpy
    NUMPY_OF_GRAPH = r"Can't call numpy\(\) on Tensor that requires grad"
    # _linalg_check_errors
    NOT_POSITIVE_DEFINITE = r"because the input is not positive-definite \(the leading minor"
    # checked_convert
    TOO_LARGE_FOR_HALF = r"value cannot be converted to type \S*Half without overflow"


def torch_error(message: str) -> TorchError | None:
    """The text may stand anywhere, since TorchScript and data loaders quote the first error."""
    return next((error for error in TorchError if re.search(error.value, message)), None)
