"""Chooses how to repair an aten call."""

from bigsafe import settings
from bigsafe.eventlog import Action
from bigsafe.policy import Repair

from ..describe import ShapeStatus, list_tensors
from ..known_arguments import find_unknown_arguments
from . import chunking, cuda_kernels, fallbacks
from .ops import (
    attention,
    convolution,
    ctc_loss,
    distances,
    embedding,
    indexing,
    masked,
    nll_loss,
    norms,
    optimizers,
    softmax_and_scans,
    sorting,
)
from .request import Finder, Request, Run, build_finder
from .resampling import grid_sample, tiles

# For ops whose repair needs no output shapes.
_WITHOUT_OUTPUT_SHAPES = optimizers.SHAPELESS_FINDERS | masked.SHAPELESS_FINDERS
# For ops whose chunks are more than slices of their arguments.
_INSTEAD_OF_CHUNKS = (
    attention.FINDERS
    | ctc_loss.FINDERS
    | indexing.FINDERS
    | nll_loss.FINDERS
    | masked.FINDERS
    | norms.BATCH_FINDERS
    | distances.FINDERS
)
# For calls that chunks would run slowly, or on a kernel that gives other results.
_BEFORE_CHUNKS = embedding.BAG_FINDERS | tiles.NEAREST_FINDERS
# For calls in which one row, plane or sample is itself too large.
_AFTER_CHUNKS = (
    convolution.FINDERS
    | embedding.FINDERS
    | grid_sample.FINDERS
    | softmax_and_scans.FINDERS
    | norms.FINDERS
    | tiles.FINDERS
    | sorting.FINDERS
    | {"roll": build_finder(fallbacks.run_roll)}
)


def find_repair(request: Request) -> Repair | None:
    def find_tiled(finders: dict[str, Finder]) -> Run | None:
        """These repairs bound their own tile sizes and index in 64 bits, so they run unguarded."""
        run = finders[request.family](request) if request.family in finders else None
        return run and settings.override_settings(mode="off")(run)

    if _writes_to_expanded_tensor(request):
        return None
    # The generic kernel and the run on copies pass every argument on to torch unchanged.
    if run := fallbacks.find_generic_kernel(request):
        return _build_repair("rerouted", run)
    if find_unknown_arguments(request.overload, request.arguments):
        run = fallbacks.find_run_on_copies(request)
    elif run := cuda_kernels.find_reroute(request) or fallbacks.find_substitute(request):
        return _build_repair("rerouted", run)
    elif request.shape_status is not ShapeStatus.RULE:
        run = find_tiled(_WITHOUT_OUTPUT_SHAPES) or fallbacks.find_run_on_copies(request)
    elif request.family in _INSTEAD_OF_CHUNKS:
        run = find_tiled(_INSTEAD_OF_CHUNKS) or fallbacks.find_run_on_copies(request)
    else:
        run = (
            find_tiled(_BEFORE_CHUNKS)
            or chunking.find_folded_chunks(request)
            or chunking.find_chunks(request, enforce_memory_budget=True)
            or find_tiled(_AFTER_CHUNKS)
            or chunking.find_chunks(request, enforce_memory_budget=False)
        )
    return _build_repair("chunked", run) if run else None


def _writes_to_expanded_tensor(request: Request) -> bool:
    """Then the result depends on the order in which the kernel writes to aliased elements."""
    return any(
        length > 1 and stride == 0
        for tensor in list_tensors(
            [request.arguments[name] for name in request.overload.mutated_parameters]
        )
        if tensor.numel()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _build_repair(action: Action, run: Run) -> Repair:
    return Repair(action, lambda: results[0] if len(results := run()) == 1 else tuple(results))
