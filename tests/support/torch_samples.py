"""Sample calls of each guarded aten op, with input shapes as functions of three sizes."""

import pytest
import torch
from torch.nn import functional

aten = torch.ops.aten
requires_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason=f"torch {torch.__version__} has no TorchScript"
)


def with_gradients(function):
    def run(*tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        result = function(*tensors)
        grad_output = torch.arange(result.numel(), device=result.device).sin().reshape(result.shape)
        return result, *torch.autograd.grad(result, tensors, grad_output.to(result.dtype))

    return run


def run_fused_rms_norm(x, weight):
    with torch.inference_mode():  # Elsewhere the CPU decomposes it before any guard.
        return aten._fused_rms_norm(x, [x.shape[-1]], weight, None)


def _sample_pad(mode, axes):
    padding = [1, 2, 2, 0, 1, 1][: 2 * axes]
    return (
        with_gradients(lambda x: functional.pad(x, padding, mode)),
        lambda a, b, c: [(a, b, *[3] * (axes - 1), c + 2)],
    )


def _sample_planes(function, axes):
    return with_gradients(function), lambda a, b, c: [(a, b, *[3] * (axes - 1), c % 3 + 3)]


def _sample_interpolate(mode, axes, **options):
    return _sample_planes(
        lambda x: functional.interpolate(x, [4] * axes, mode=mode, **options), axes
    )


def _sample_pools(n):
    def run_fractional_pool(x):
        random_samples = torch.full((*x.shape[:2], n), 0.3, dtype=x.dtype, device=x.device)
        return getattr(functional, f"fractional_max_pool{n}d")(
            x, 1, 2, _random_samples=random_samples
        )

    def sample_pool(name, *arguments, **options):
        return _sample_planes(
            lambda x: getattr(functional, f"{name}{n}d")(x, *arguments, **options), n
        )

    return {
        f"avg_pool {n}d": sample_pool("avg_pool", 2, ceil_mode=True),
        f"max_pool {n}d": sample_pool("max_pool", 3, 2, 1),
        f"adaptive_avg_pool {n}d": sample_pool("adaptive_avg_pool", 2),
        f"adaptive_max_pool {n}d": sample_pool("adaptive_max_pool", 2),
        f"fractional_max_pool {n}d": _sample_planes(run_fractional_pool, n),
        f"grid_sample {n}d": (
            with_gradients(
                lambda x, grid: functional.grid_sample(x, grid.tanh(), align_corners=True)
            ),
            lambda a, b, c: [(a * b, 2, *[3] * n), (a * b, *[2] * n, n)],
        ),
    }


def _sample_loss(function, reduction, *plane, labels=False):
    def compute_loss(x):
        target = (x if labels else x[:, 0]).detach().gt(0).long().contiguous()
        return function(x.contiguous(), target, reduction=reduction)

    return with_gradients(compute_loss), lambda a, b, c: [(3 * a * b, c + 1, *plane)]


def _sample_3d(function):
    return function, lambda a, b, c: [(a, b, c)]


def _make_indices(shape, length, like):
    """Return indices below `length`, with duplicates."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, device=like.device) * 7 // 2 % length).view(shape)


def _make_permutation(length, like):
    return torch.arange(length, device=like.device).flip(0)


def _sample_large(function, axes, channels=2):
    """Each plane of the sample exceeds the limit."""
    lengths = {1: (250,), 2: (15, 16), 3: (6, 7, 6)}[axes]
    return with_gradients(function), lambda a, b, c: [
        (
            a % 2 + 1,
            channels,
            *(n + extra % 3 for n, extra in zip(lengths, (c, b, a), strict=False)),
        )
    ]


def _sample_large_planes(n):
    def sample_resize(mode, **options):
        return _sample_large(lambda x: functional.interpolate(x, mode=mode, **options), n)

    def sample_call(name, *arguments, **options):
        return _sample_large(
            lambda x: getattr(functional, name.format(n))(x, *arguments, **options), n
        )

    linear = ("linear", "bilinear", "trilinear")[n - 1]
    samples = {
        "reflect": sample_call("pad", [3, -1, 2, 0, 1, 1][: 2 * n], "reflect"),
        "replicate": sample_call("pad", [-1, 4, 2, 0, 1, 1][: 2 * n], "replicate"),
        "nearest": sample_resize("nearest", scale_factor=1.3),
        "nearest-exact": sample_resize("nearest-exact", size=5),
        "linear": sample_resize(linear, scale_factor=0.6),
        "aligned": sample_resize(linear, size=9, align_corners=True),
        "avg_pool": sample_call("avg_pool{}d", 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "max_pool": sample_call("max_pool{}d", 3, 2, 1, 2, ceil_mode=True),
        "adaptive_avg_pool": sample_call("adaptive_avg_pool{}d", 4),
        "adaptive_max_pool": sample_call("adaptive_max_pool{}d", 1),
    }
    return {f"large {name} {n}d": sample for name, sample in samples.items()}


def _sample_grid_sample(n, mode, padding, aligned):
    def sample(x, grid):
        return functional.grid_sample(x, grid, mode, padding, aligned)

    return with_gradients(sample), lambda a, b, c: [
        (2, a, *[18 - 4 * n + n % 2] * n),
        (2, b, *[c] * (n - 1), n),
    ]


def _sample_convolution(n, transposed, groups, **options):
    function = getattr(functional, f"conv{'_transpose' * transposed}{n}d")

    def shapes(a, b, c):
        in_channels, out_channels = groups * (b % 3 + 1), groups * (c % 4 + 1)
        channels = (
            (in_channels, out_channels // groups)
            if transposed
            else (out_channels, in_channels // groups)
        )
        return [
            (a % 3 + 1, in_channels, *[c + 5] * (n - 1), b + 5),
            (*channels, *[2] * (n - 1), 3),
            (out_channels,),
        ]

    return with_gradients(lambda *tensors: function(*tensors, groups=groups, **options)), shapes


def _sample_batch_norm(training):
    def normalize(x, weight, bias):
        mean, variance = weight.detach().clone(), bias.detach().exp()
        y = functional.batch_norm(x, mean, variance, weight, bias, training)
        return y + (mean + variance)[:, None]

    return with_gradients(normalize), lambda a, b, c: [(a + 2, b, 5 * c), (b,), (b,)]


def _run_batch_norm_forms(x, weight):
    """Call the batch norm variants that exported programs use."""
    x, vectors = x.contiguous(), [weight.float().exp() for _ in range(4)]
    y, mean, rstd, reserve = aten._batch_norm_with_update(x, *vectors, 0.1, 1e-5)
    saved = *vectors[2:], mean, rstd, True, 1e-5, [True] * 3, reserve
    gradients = aten.batch_norm_backward(x.sin(), x, vectors[0], *saved)
    return y, *gradients, *aten._native_batch_norm_legit(x, *vectors, True, 0.1, 1e-5), *vectors


def _sample_attention(masked, causal, group=1):
    def attend(q, k, v, *mask):
        tensors = (tensor.contiguous() for tensor in (q, k, v))
        mask = mask[0].detach().contiguous() if mask else None
        return functional.scaled_dot_product_attention(
            *tensors, mask, is_causal=causal, enable_gqa=group > 1
        )

    def shapes(a, b, c):
        return [(2, group * (a % 2 + 1), 3 * b, 8), *[(2, a % 2 + 1, 3 * c, 8)] * 2]

    def attend_with_mask(q, k, v):
        scores = torch.arange(q.shape[2] * k.shape[2], device=q.device).view(-1, k.shape[2])
        return attend(q, k, v, scores.sin().to(q.dtype).masked_fill(scores % 3 == 1, -torch.inf))

    return with_gradients(attend_with_mask if masked else attend), shapes


def _sample_bags(mode, weighted=False):
    def run_bags(table):
        indices = _make_indices([12], len(table), table)
        offsets = torch.tensor([0, 3, 3, 8], device=table.device)
        weights = table.flatten()[:1].expand(12) + indices if weighted else None
        return functional.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=3
        )

    return with_gradients(run_bags), lambda a, b, c: [(a + 4, b * c)]


def _sample_ctc(is_concatenated):
    def compute_loss(x):
        lengths = [row % 2 + 1 for row in range(x.shape[1])]
        targets = _make_indices([sum(lengths)] if is_concatenated else [len(lengths), 2], 2, x) + 1
        sizes = [len(x)] * len(lengths), lengths
        return functional.ctc_loss(x.float().log_softmax(2), targets, *sizes, reduction="none")

    return with_gradients(compute_loss), lambda a, b, c: [(5, a * b // 3 + 3, 3)]


def _sample_matrices(function):
    """The matrices are well conditioned, in a dtype that the solvers support."""

    def solve(x):
        results = function(x.float() + 9 * torch.eye(x.shape[-1], device=x.device))
        return tuple(results) if isinstance(results, tuple) else results

    return solve, lambda a, b, c: [(a, b, c % 3 + 2, c % 3 + 2)]


def _sample_unpool(n):
    def unpool(x):
        pooled, indices = getattr(functional, f"max_pool{n}d")(x, 2, return_indices=True)
        return getattr(functional, f"max_unpool{n}d")(pooled, indices, 2, output_size=x.shape)

    return _sample_large(unpool, n)


def _run_encoder_layer(x):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).to(x).eval()
    with torch.no_grad():
        padding = _make_indices(x.shape[:2], 9, x) == 4
        return layer(x.contiguous(), src_key_padding_mask=padding)


def _run_masked_softmax(x):
    return torch._masked_softmax(x.contiguous(), _make_indices(x.shape, 9, x) == 8, 2, 2)


linalg = torch.linalg
_LINEAR_ALGEBRA = {
    "det": lambda a: (linalg.det(a / 9), *linalg.slogdet(a)),
    "eigh": lambda a: (linalg.eigvalsh(a), *map(torch.abs, linalg.eigh(a))),
    "eig": lambda a: (linalg.eigvals(a), *map(torch.abs, linalg.eig(a))),
    "svd": lambda a: (linalg.svdvals(a), *map(torch.abs, linalg.svd(a[..., 1:]))),
    "qr": lambda a: (*linalg.qr(a[..., 1:]), linalg.qr(a, "r")[1]),
    "reflectors": lambda a: (torch.ormqr(*a.geqrf(), a), linalg.householder_product(*a.geqrf())),
    "inv": lambda a: (linalg.inv(a), linalg.matrix_exp(a.contiguous() / 9)),
    "cholesky": lambda a: (
        linalg.cholesky(a),
        a.cholesky_inverse(),
        a.cholesky_solve(a),
    ),
    "lu": lambda a: (*linalg.lu(a), *torch.lu_unpack(*linalg.lu_factor(a))),
    "lu_solve": lambda a: linalg.lu_solve(*linalg.lu_factor(a), a.mT),
    "ldl": lambda a: linalg.ldl_solve(*linalg.ldl_factor(a), a),
    "solve": lambda a: (
        linalg.solve(a, a.mT),
        linalg.solve(a[0, 0], a),
        linalg.solve(a, a[..., 0]),
    ),
    "triangular": lambda a: (linalg.solve_triangular(a, a, upper=True), *a.triangular_solve(a)),
}
# Each of these ops exists in only some of the supported torch versions.
if hasattr(aten, "cholesky"):
    _LINEAR_ALGEBRA["Tensor.cholesky"] = lambda a: a.cholesky()
if hasattr(aten, "linalg_polar"):
    _LINEAR_ALGEBRA["polar"] = lambda a: linalg.polar(a[..., 1:])
if hasattr(aten, "linalg_matrix_sqrth"):
    _LINEAR_ALGEBRA["matrix_sqrth"] = linalg.matrix_sqrth

# Name: the call, and the shapes of its tensors.
SAMPLES = {
    "softmax": _sample_3d(with_gradients(lambda x: x.softmax(-1))),
    "softmax inner": _sample_3d(with_gradients(lambda x: x.softmax(1))),
    "log_softmax": _sample_3d(with_gradients(lambda x: x.log_softmax(0))),
    "layer_norm": (
        with_gradients(lambda x, w, b: functional.layer_norm(x, w.shape, w, b)),
        lambda a, b, c: [(a, b, c + 3), (c + 3,), (c + 3,)],
    ),
    "layer_norm no affine": (
        with_gradients(lambda x: functional.layer_norm(x, x.shape[-2:])),
        lambda a, b, c: [(a, b, 4, c)],
    ),
    "rms_norm": (
        with_gradients(lambda x, w: functional.rms_norm(x, w.shape, w)),
        lambda a, b, c: [(a, b, c + 3), (c + 3,)],
    ),
    "fused rms_norm": (run_fused_rms_norm, lambda a, b, c: [(a, b, c), (c,)]),
    "cumsum": _sample_3d(with_gradients(lambda x: x.cumsum(1))),
    "cumsum to double": _sample_3d(lambda x: x.cumsum(0, dtype=torch.float64)),
    "cumsum of bool": _sample_3d(lambda x: (x > 0).cumsum(2)),
    "cumsum in place": _sample_3d(lambda x: x.cumsum_(1)),
    "cumprod": _sample_3d(lambda x: x.cumprod(-1)),
    "logcumsumexp": _sample_3d(lambda x: x.logcumsumexp(1)),
    "cummax": _sample_3d(lambda x: tuple(x.cummax(1))),
    "cummin": _sample_3d(lambda x: tuple(x.cummin(-1))),
    **{
        f"{mode} {n}d": _sample_pad(mode, n) for mode in ("reflect", "replicate") for n in (1, 2, 3)
    },
    **_sample_pools(2),
    **_sample_pools(3),
    **{
        f"{mode} {n}d": _sample_interpolate(mode, n)
        for n, linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear"))
        for mode in (linear, "nearest", "nearest-exact")
    },
    "bicubic 2d": _sample_interpolate("bicubic", 2),
    **{
        f"antialiased {m} 2d": _sample_interpolate(m, 2, antialias=True)
        for m in ("bilinear", "bicubic")
    },
    "nll_loss": _sample_loss(functional.nll_loss, "mean"),
    "nll_loss of images": _sample_loss(functional.nll_loss, "none", 1, 3),
    "multi_margin_loss": _sample_loss(functional.multi_margin_loss, "sum"),
    "multilabel_margin_loss": _sample_loss(functional.multilabel_margin_loss, "none", labels=True),
    "arange": _sample_3d(lambda x: torch.arange(7, -3 * x.numel(), -3, device=x.device)),
    "arange of floats": _sample_3d(
        lambda x: torch.arange(-0.5, x.numel() / 7, 0.1, device=x.device)
    ),
    **{
        f"long {name}": (with_gradients(function), lambda a, b, c: [(a % 3 + 1, 9 * b * c, 2)])
        for name, function in {
            "softmax": lambda x: x.softmax(1),
            "log_softmax": lambda x: x.log_softmax(-2),
            "cumsum": lambda x: x.cumsum(1),
            "logcumsumexp": lambda x: x.logcumsumexp(1),
        }.items()
    },
    "long cumprod": _sample_3d(lambda x: (1 + x.flatten() / 99).cumprod(0)),
    "long cummax": _sample_3d(lambda x: tuple(x.flatten().round().cummax(0))),
    "long cumsum in place": _sample_3d(lambda x: x.flatten().mul(50).to(torch.int8).cumsum_(0)),
    **{name: sample for n in (1, 2, 3) for name, sample in _sample_large_planes(n).items()},
    "large bicubic": _sample_large(lambda x: functional.interpolate(x, (9, 20), mode="bicubic"), 2),
    **{
        f"large antialiased {mode}": _sample_large(
            lambda x, mode=mode: functional.interpolate(x, (4, 19), mode=mode, antialias=True), 2
        )
        for mode in ("bilinear", "bicubic", "lanczos")[
            : 2 + hasattr(aten, "_upsample_lanczos2d_aa")
        ]
    },
    "unpool 2d": _sample_unpool(2),
    "unpool 3d": _sample_unpool(3),
    "large grid_sample": _sample_grid_sample(2, "bilinear", "reflection", False),
    "large grid_sample cubic": _sample_grid_sample(2, "bicubic", "zeros", True),
    "large grid_sample 3d": _sample_grid_sample(3, "bilinear", "border", False),
    "conv1d": _sample_convolution(1, False, 1, stride=4, padding=3),
    "conv2d": _sample_convolution(2, False, 2, stride=(1, 2), padding=1, dilation=2),
    "conv3d": _sample_convolution(3, False, 1, stride=3),
    "conv_transpose1d": _sample_convolution(1, True, 3, stride=5, output_padding=3),
    "conv_transpose2d": _sample_convolution(2, True, 1, stride=2, padding=(2, 1), dilation=(1, 2)),
    "unfold and fold": (
        with_gradients(lambda x: functional.unfold(x, 2)),
        lambda a, b, c: [(a * b, 2, 3, 3)],
    ),
    "long layer_norm": (
        with_gradients(lambda x, w, b: functional.layer_norm(x, w.shape, w, b)),
        lambda a, b, c: [(a % 3 + 1, 9 * b, c), (9 * b, c), (9 * b, c)],
    ),
    "long fused rms_norm": (run_fused_rms_norm, lambda a, b, c: [(2, 9 * b * c), (9 * b * c,)]),
    "group_norm": (
        with_gradients(lambda x, w, b: functional.group_norm(x, 2, w, b)),
        lambda a, b, c: [(a, 4, b + 1, c + 1), (4,), (4,)],
    ),
    "instance_norm": (with_gradients(functional.instance_norm), lambda a, b, c: [(a, b, 3, c + 2)]),
    "batch_norm": _sample_batch_norm(training=True),
    "batch_norm in eval": _sample_batch_norm(training=False),
    "batch_norm forms": (_run_batch_norm_forms, lambda a, b, c: [(a + 2, b, 5 * c), (b,)]),
    "weight_norm": (
        with_gradients(lambda v, g: torch._weight_norm(v.contiguous(), g.contiguous())),
        lambda a, b, c: [(a * b, c, 2), (a * b, 1, 1)],
    ),
    "sort": _sample_3d(lambda x: tuple(x.sort(dim=1, stable=True))),
    "long sort": _sample_3d(lambda x: tuple(x.flatten().mul(3).round().sort(stable=True))),
    "long sort descending": _sample_3d(
        lambda x: tuple(x.flatten().log().sort(descending=True, stable=True))
    ),
    "topk": _sample_3d(lambda x: x.topk(1 + x.shape[0] // 2, 0)[0]),
    "long topk": _sample_3d(lambda x: x.flatten().topk(len(x), largest=False)[0]),
    "selections": _sample_3d(
        lambda x: (
            x.kthvalue(1, 1)[0],
            x.median(0)[0],
            x.nanmedian(2, True)[0],
            x.round().mode()[0],
        )
    ),
    "search": _sample_3d(
        lambda x: (
            torch.searchsorted(x.contiguous().sort()[0], x.contiguous()),
            torch.bucketize(x.contiguous(), x[0, 0].sort()[0]),
        )
    ),
    "fft": _sample_3d(
        lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x.float(), 8), dim=1))
    ),
    "roll": _sample_3d(lambda x: (x.roll(2, 1), x.roll(5), x.roll((1, -2, 3), (0, 1, 2)))),
    "triangles": _sample_3d(lambda x: (x.tril(1), x.flatten(1).triu(-1), x.clone().tril_())),
    "histc": _sample_3d(lambda x: x.float().histc(5, -2, 2)),
    "linspace": _sample_3d(lambda x: torch.linspace(-3, 5, x.numel(), device=x.device)),
    "logspace": _sample_3d(lambda x: torch.logspace(2, -1, x.numel(), device=x.device)),
    "gather": _sample_3d(
        with_gradients(lambda x: x.gather(1, _make_indices(x.shape, x.shape[1], x)[1:]))
    ),
    "scatter": _sample_3d(
        lambda x: x.flatten().scatter(0, _make_permutation(x.numel(), x), x.flatten())
    ),
    "scatter a value": _sample_3d(
        lambda x: x.scatter(2, _make_indices(x.shape, x.shape[2], x), 2, reduce="add")
    ),
    **{
        f"scatter_reduce {reduce}": _sample_3d(
            lambda x, reduce=reduce: x.scatter_reduce(
                0, _make_indices(x.shape, len(x), x), x.cos(), reduce, include_self=reduce != "amax"
            )
        )
        for reduce in ("sum", "prod", "mean", "amax")
    },
    "index_select": _sample_3d(
        with_gradients(lambda x: x.index_select(0, _make_indices([11], len(x), x)))
    ),
    "index_add": _sample_3d(
        lambda x: x.index_add_(2, _make_indices(x.shape[2:], 1, x).int(), x.cos(), alpha=2)
    ),
    "index_copy": _sample_3d(lambda x: x.index_copy(1, _make_permutation(x.shape[1], x), x.cos())),
    "index_fill": _sample_3d(lambda x: x.index_fill(0, _make_indices([2], 2, x) - 1, 7)),
    "index_reduce": _sample_3d(
        lambda x: x.index_reduce(0, _make_indices([len(x)], len(x), x), x, "amin")
    ),
    "index": _sample_3d(with_gradients(lambda x: x[:, _make_indices([2, 3], x.shape[1], x)])),
    "index non-adjacent": _sample_3d(
        with_gradients(lambda x: x[_make_indices([9], len(x), x), :, -_make_indices([2, 1], 2, x)])
    ),
    "mask": _sample_3d(with_gradients(lambda x: x[x > 0])),
    "nonzero": _sample_3d(lambda x: x.round().nonzero()),
    "masked_scatter": _sample_3d(lambda x: x.masked_scatter(x[0] > 0, x.cos())),
    "embedding": (
        with_gradients(
            lambda table: functional.embedding(_make_indices([4, 5], len(table), table), table, 0)
        ),
        lambda a, b, c: [(a * b * 4, c)],
    ),
    "embedding_bag": _sample_bags("sum", weighted=True),
    "embedding_bag mean": _sample_bags("mean"),
    "embedding_bag max": _sample_bags("max"),
    "embedding_bag forward": (
        lambda table: functional.embedding_bag(_make_indices([4, 5], len(table), table), table),
        lambda a, b, c: [(a * b * 4, c)],
    ),
    "long cross_entropy": (
        with_gradients(
            lambda x: functional.cross_entropy(x, _make_indices([3], 9, x), ignore_index=3)
        ),
        lambda a, b, c: [(3, 9 * b * c)],
    ),
    "multi_margin_loss mean": _sample_loss(functional.multi_margin_loss, "mean"),
    "multilabel_margin_loss mean": _sample_loss(
        functional.multilabel_margin_loss, "mean", labels=True
    ),
    "ctc_loss": _sample_ctc(is_concatenated=False),
    "ctc_loss concatenated": _sample_ctc(is_concatenated=True),
    "attention": _sample_attention(masked=False, causal=False),
    "attention masked": _sample_attention(masked=True, causal=False),
    "attention causal": _sample_attention(masked=False, causal=True, group=2),
    "transformer fast path": (_run_encoder_layer, lambda a, b, c: [(a * b, 3, 4)]),
    "masked softmax": _sample_3d(with_gradients(_run_masked_softmax)),
    "cdist": (
        with_gradients(lambda x, y: torch.cdist(x.float(), y.float(), 1.5)),
        lambda a, b, c: [(a, b, 3), (a, 2 * c, 3)],
    ),
    "pdist": (with_gradients(lambda x: torch.pdist(x.float())), lambda a, b, c: [(4 * a + b, c)]),
    "cross": (torch.linalg.cross, lambda a, b, c: [(a * b, c, 3)] * 2),
    **{name: _sample_matrices(function) for name, function in _LINEAR_ALGEBRA.items()},
    "int8 weights": (
        lambda x: torch._weight_int8pack_mm(
            x.contiguous(), _make_indices([1, 32], 9, x).to(torch.int8), x[0, :1].clone()
        ),
        lambda a, b, c: [(a * b, 32)],
    ),
    "mm": (with_gradients(torch.mm), lambda a, b, c: [(3 * a, 3 * b), (3 * b, 3 * c)]),
    "mm out": (
        lambda x, y, out: torch.mm(x, y, out=out),
        lambda a, b, c: [(a, 9 * b), (9 * b, c), (a, c)],
    ),
    "mm resized out": (
        lambda x, y: torch.mm(x, y, out=x.new_empty(0)),
        lambda a, b, c: [(3 * a, b), (b, 3 * c)],
    ),
    "linear": (
        with_gradients(functional.linear),
        lambda a, b, c: [(a, b, 5 * c), (b, 5 * c), (b,)],
    ),
    "addmm": (
        lambda z, x, y: torch.addmm(z, x, y, beta=0.5, alpha=2),
        lambda a, b, c: [(a, 1), (a, 20 * b), (20 * b, c)],
    ),
    "addmm in place": (
        lambda z, x, y: z.addmm_(x, y, beta=3),
        lambda a, b, c: [(a, c), (a, 20 * b), (20 * b, c)],
    ),
    "addmm with gelu": (
        lambda z, x, y: torch._addmm_activation(z, x, y, use_gelu=True),
        lambda a, b, c: [(3 * c,), (3 * a, b), (b, 3 * c)],
    ),
    "bmm": (with_gradients(torch.bmm), lambda a, b, c: [(a, b, 3 * c), (a, 3 * c, 5)]),
    "baddbmm": (torch.baddbmm, lambda a, b, c: [(b, 1), (a, b, 20 * c), (a, 20 * c, 2)]),
    "einsum": (
        lambda x, y: torch.einsum("abc,cb->a", x, y),
        lambda a, b, c: [(a, b, c), (c, b)],
    ),
    "mv": (torch.mv, lambda a, b, c: [(a * b, 9 * c), (9 * c,)]),
    "addmv": (torch.addmv, lambda a, b, c: [(a,), (a, 9 * b * c), (9 * b * c,)]),
    "dot": (torch.dot, lambda a, b, c: [(a * b * c,)] * 2),
    "vdot": (
        lambda x, y: torch.vdot(x.cfloat() * 1j, y.cfloat() * (1 + 2j)),
        lambda a, b, c: [(a * b * c,)] * 2,
    ),
}
if hasattr(aten, "_upsample_inter_area2d"):
    SAMPLES["inter-area 2d"] = (
        lambda x: functional.interpolate(x, (2, 4), mode="inter-area"),
        lambda a, b, c: [(a, b, 3, c % 3 + 3)],
    )
LAYOUTS = ("contiguous", "reversed", "channels last", "strided")


def make_tensors(shapes, layout, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for shape in shapes:
        axes = list(range(len(shape)))
        orders = {"reversed": axes[::-1], "channels last": axes[:1] + axes[2:] + axes[1:2]}
        if layout == "strided":
            tensor = torch.empty([2 * n for n in shape], dtype=dtype, device=device)
            tensor = tensor[(slice(None, None, 2),) * len(shape)]
        else:
            order = orders.get(layout, axes)
            tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        tensors.append(tensor.copy_(torch.randn(shape, generator=generator)))
    return tensors


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_same(actual, expected, **tolerances):
    """Compare values, dtypes, and the strides of axes longer than 1."""
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for a, b in zip(as_tuple(actual), as_tuple(expected), strict=True):
        strides = zip(a.shape, a.stride(), b.stride(), strict=True)
        assert not a.numel() or all(n < 2 or s == t for n, s, t in strides), (
            a.stride(),
            b.stride(),
        )
