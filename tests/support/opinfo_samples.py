"""torch's own samples of its ops. ALL_SAMPLES=1 selects all of them, not a seeded subset.

As a script, it prints the digests of their results. It never imports bigsafe.
"""

import hashlib
import json
import os
import random
import re
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

ALL = bool(os.environ.get("ALL_SAMPLES"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAMILIES = {
    "norms": r"(layer|rms|group|batch|instance)_norm",
    "softmax": r"softm(ax|in)",
    "scans": r"(^|\.)(log)?cum(sum|prod|m[ai][xn])",
    "sort": r"^(arg|m)?sort|topk|kthvalue",
    "losses": r"_loss|cross_entropy",
    "indexing": r"embedding|gather|^scatter|^index_|take_along|masked_scatter",
    "pads": r"functional\.pad",
    "pooling": r"pool",
    "interpolation": r"interpolate|upsample",
    "grid sampling": r"grid_sample",
    "convolution": r"functional\.conv",
    "attention": r"attention",
    "distances": r"[cp]dist",
    "products": r"^(add|badd|b)?m[mv]$|^v?dot$|matmul|functional\.linear|einsum",
    "linear algebra": r"^linalg\.|cholesky|^lu|^svd$|^qr|geqrf|ormqr|triangular_solve|matrix_exp",
    "factories": r"^(arange|linspace|logspace)",
}
# Their results are uninitialized or nondeterministic, or they are not aten ops.
# meshgrid's samples come in an order that differs from process to process.
_EXCLUDED_OPS = re.compile(r"empty|resize|^linalg\.lstsq|jiterator|meshgrid")


def get_family(op):
    return next((name for name, regex in FAMILIES.items() if re.search(regex, op.name)), None)


OPS = [
    op
    for op in op_db
    if op.supports_dtype(torch.float32, DEVICE)
    and not _EXCLUDED_OPS.search(op.name)
    and (ALL or get_family(op) or random.Random(op.full_name).random() < 0.25)
]


def list_samples(op):
    torch.manual_seed(0)
    all_samples = list(op.sample_inputs(DEVICE, torch.float32, requires_grad=op.supports_autograd))
    return all_samples if ALL else random.Random(0).sample(all_samples, min(3, len(all_samples)))


def list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _copy_tensor(tensor):
    """Copy with the same strides, because batch norm and embedding can mutate their arguments."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor
    copy = tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.detach().requires_grad_(tensor.requires_grad)


def run_sample(op, sample):
    """Return the outputs, the gradients, and the arguments after the call."""
    torch.manual_seed(0)
    args, kwargs = tree_map_only(
        torch.Tensor, _copy_tensor, ((sample.input, *sample.args), sample.kwargs)
    )
    inputs = list_tensors((args, kwargs))
    outputs = list_tensors(op(*args, **kwargs))
    roots = [
        output for output in outputs if output.requires_grad and output.layout == torch.strided
    ]
    gradients = ()
    if roots:
        # The signs and phases of singular vectors and eigenvectors have no gradient.
        roots = [root.abs() if re.search("svd|eig", op.name) else root for root in roots]
        grad_outputs = [
            torch.randn(root.shape, dtype=root.dtype, device=root.device) for root in roots
        ]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = torch.autograd.grad(roots, leaves, grad_outputs, allow_unused=True)
    values = *outputs, *list_tensors(gradients), *inputs
    return tuple(t.detach() if t.layout == torch.strided else t.detach().to_dense() for t in values)


def compute_digests(op):
    digests = []
    for sample in list_samples(op):
        try:
            text = str([(t.dtype, t.shape, t.stride(), t.tolist()) for t in run_sample(op, sample)])
        except Exception as error:
            text = repr(error).partition("\\n")[0]
        digests.append(hashlib.sha256(text.encode()).hexdigest()[:12])
    return digests


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({op.full_name: compute_digests(op) for op in OPS}))
