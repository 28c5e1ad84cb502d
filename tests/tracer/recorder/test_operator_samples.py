"""PyTorch's own samples give the same bits, strides and errors when they are recorded.

By default the operators run that PyTorch changes under a dispatch mode, and a slice of the others.
`make op-db` runs all of them.
"""

import os
from functools import partial
from itertools import islice

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from support.audit import bits, check_structure, record_call

EVERYTHING = bool(os.environ.get("GRADWALK_ALL_OP_DB"))
CHANGED_BY_A_MODE = {
    "_foreach_max", "atan2", "cumprod", "linalg.cond", "linalg.det", "linalg.eig", "linalg.eigh",
    "linalg.householder_product", "linalg.matrix_norm", "linalg.svdvals", "masked_fill", "matmul",
    "median", "nn.functional.layer_norm", "nn.functional.linear", "prod", "quantile",
}  # fmt: skip


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def derivatives(call, arguments):
    """The result, and its first and second derivatives."""
    inputs = [tensor for tensor in tensors(arguments) if tensor.requires_grad]
    outputs = call(*arguments)
    for create_graph in True, False:
        yield outputs
        outputs = [tensor for tensor in tensors(outputs) if tensor.requires_grad]
        if not (outputs and inputs):
            return
        seeds = [torch.randn_like(tensor) for tensor in outputs]
        grad = partial(torch.autograd.grad, outputs, inputs, seeds, allow_unused=True)
        yield grad(retain_graph=True)
        outputs = grad(create_graph=True) if create_graph else ()


def without_gradients(call, arguments):
    yield call(*tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


def tangents(call, arguments):
    def dual(x):
        return forward_ad.make_dual(x.detach(), torch.randn_like(x)) if x.requires_grad else x

    with forward_ad.dual_level():
        outputs = call(*tree_map_only(torch.Tensor, dual, arguments))
        yield [tuple(forward_ad.unpack_dual(tensor)) for tensor in tensors(outputs)]


def outcomes(info, samples):
    def call(first, args, kwargs):
        return info.op(first, *args, **kwargs)

    found = []
    for sample in samples:
        for way in derivatives, without_gradients, tangents:
            torch.manual_seed(0)
            try:
                for result in way(call, (sample.input, sample.args, sample.kwargs)):
                    found.append(bits(result))
            except Exception as error:
                found.append((type(error), str(error).partition("\n")[0]))
    return found


def samples_of(info):
    torch.manual_seed(0)
    most = 40 if EVERYTHING else 4
    for dtype in torch.float32, torch.complex64:
        if dtype in info.supported_dtypes("cpu"):
            samples = info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd)
            yield from islice(samples, most)
    if info.error_inputs_func:
        yield from islice((error.sample_input for error in info.error_inputs("cpu")), most)
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_bsc) * EVERYTHING:
        if info.supports_sparse_layout(layout) and torch.float32 in info.supported_dtypes("cpu"):
            yield from islice(info.sample_inputs_sparse(layout, "cpu", torch.float32), 8)


@pytest.mark.filterwarnings("ignore")
def test_op_db():
    from torch.testing._internal import common_methods_invocations as db

    infos = [*db.op_db, *db.foreach_unary_op_db, *db.foreach_binary_op_db]
    infos += [*db.foreach_pointwise_op_db, *db.foreach_reduce_op_db, *db.foreach_other_op_db]
    compared, wrong = 0, []
    for number, info in enumerate(infos):
        chosen = EVERYTHING or number % 40 == 0 or info.name in CHANGED_BY_A_MODE
        if not chosen or "empty" in info.name:
            continue
        expected = outcomes(info, list(samples_of(info)))
        found, recording = record_call(partial(outcomes, info, list(samples_of(info))))
        check_structure(recording)
        compared += len(expected)
        # A few operators return memory that they have not filled.
        if found != expected and outcomes(info, list(samples_of(info))) == expected:
            wrong.append(info.full_name)
    print(f"{compared} results compared")
    assert compared > 500 and wrong == []
