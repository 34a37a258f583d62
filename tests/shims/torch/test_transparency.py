"""The guard has no observable effect beyond repairing oversized calls."""

import copy
import gc
import pickle
import weakref

import onnxruntime
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import bigsafe
from tests.support.torch_samples import requires_torchscript

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(9, 4), nn.Conv1d(5, 5, 3, padding=1)
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 3)
        self.activation = torch.softmax

    def forward(self, tokens):
        return self.activation(self.linear(self.norm(self.convolution(self.table(tokens)))), -1)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model().eval()


def make_tokens(row_count):
    return torch.arange(5 * row_count).view(row_count, 5) % 9


def export_model(model):
    shapes = ({0: torch.export.Dim("rows")},)
    return torch.export.export(model, (make_tokens(4),), dynamic_shapes=shapes).module()


CONVERSIONS = {
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "fx": torch.fx.symbolic_trace,
    "export with dynamic shapes": export_model,
}
TORCHSCRIPT_CONVERSIONS = {
    "script": lambda model: torch.jit.script(model),
    "trace": lambda model: torch.jit.trace(model, make_tokens(4)),
}


@pytest.mark.parametrize("limit", [None, 30])
@pytest.mark.parametrize(
    "name",
    [
        *CONVERSIONS,
        *(pytest.param(name, marks=requires_torchscript) for name in TORCHSCRIPT_CONVERSIONS),
    ],
)
def test_converted_model_gives_the_same_output(name, limit, model):
    """A repair that happens while a model is traced is not recorded in the trace."""
    with bigsafe.override(limit=limit):
        converted = (CONVERSIONS | TORCHSCRIPT_CONVERSIONS)[name](model)
    assert torch.equal(converted(make_tokens(7)), model(make_tokens(7)))


@pytest.mark.parametrize("dynamo", [True, pytest.param(False, marks=requires_torchscript)])
def test_onnx_export(dynamo, model, tmp_path):
    axes = {"dynamic_shapes": ({0: "rows"},)} if dynamo else {"dynamic_axes": {"x": {0: "rows"}}}
    path = tmp_path / "model.onnx"
    with bigsafe.override(limit=30):
        torch.onnx.export(model, (make_tokens(4),), path, input_names=["x"], dynamo=dynamo, **axes)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": make_tokens(7).numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(make_tokens(7)))


def test_compile_makes_the_same_graphs(python):
    script = """
        import torch, bigsafe
        graphs = []
        def record_graph(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        @torch.compile(backend=record_graph)
        def run_model(x):
            y = torch.layer_norm(x @ x.T, x.shape[:1]).sort()[0]
            torch._dynamo.graph_break()
            return y.softmax(1)[y.nonzero()[:, 0]].cumsum(0)
        for rows in (4, 9, 12):
            run_model(torch.arange(rows * 3.0).view(rows, 3).sin())
        print(graphs)
    """
    unguarded = python(script, BIGSAFE_MODE="off").stdout
    assert unguarded.count(",") >= 3
    assert python(script, BIGSAFE_LIMIT="40").stdout == unguarded


def test_subclass_sees_the_function_that_was_called(events):
    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            recorded_calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    recorded_calls, weight = [], torch.ones(9, 5).as_subclass(RecordingTensor)
    with bigsafe.override(limit=20):
        result = functional.linear(torch.ones(9, 5), weight)
    assert [func is functional.linear for func in recorded_calls] == [True]
    assert (type(result), len(events)) == (RecordingTensor, 1)


def test_wrapper_subclass_has_its_inner_tensors_guarded(events):
    x = torch.randn(9, 5)
    with bigsafe.override(limit=20):
        result = TwoTensor(x, -x).cumsum(1)
    torch.testing.assert_close((result.a, result.b), (x.cumsum(1), -x.cumsum(1)))
    assert len(events) == 2


def test_tensors_without_storage_pass(events):
    with bigsafe.override(mode="strict"):
        assert torch.empty(2**20, 2**20, device="meta").softmax(1).is_meta
        with FakeTensorMode():
            assert torch.empty(2**20, 2**20).softmax(1).shape == (2**20, 2**20)
    assert events == []


def test_modes_see_only_the_users_call():
    recorded_calls = []

    class RecordingFunctionMode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            recorded_calls.append(func)
            return func(*args, **(kwargs or {}))

    class RecordingDispatchMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            recorded_calls.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(9, 5)
    with bigsafe.override(limit=10):
        for mode in (RecordingFunctionMode(), RecordingDispatchMode()):
            with mode:
                torch.cumsum(x, 1)
    assert recorded_calls == [torch.cumsum, torch.ops.aten.cumsum.default]


X, INDICES = torch.ones(9, 5), torch.arange(9)
INVALID_CALLS = [
    lambda: X @ torch.ones(6, 9),
    lambda: X @ X.T.double(),
    lambda: X.cumsum(2),
    lambda: X.long().softmax(1),
    lambda: X.flatten().long().softmax(0),
    lambda: torch.layer_norm(X, [4]),
    lambda: torch.layer_norm(X, [9, 5], torch.ones(5)),
    lambda: torch.mm(X, X.T, out=torch.ones(9, 9).double()),
    lambda: X.topk(6),
    lambda: X.gather(0, INDICES.view(9, 1) + 1),
    lambda: X.gather(1, INDICES),
    lambda: X.scatter(0, INDICES.view(9, 1), X.double()),
    lambda: X.index_add(0, INDICES[:3], X),
    lambda: X.index_put((INDICES + 1,), X, accumulate=True),
    lambda: X.index_put((INDICES,), X[:4], accumulate=True),
    lambda: X.masked_scatter(X > 0, X[0]),
    lambda: X.roll((1, 2), 0),
    lambda: functional.embedding(INDICES + 1, X),
    lambda: functional.embedding_bag(INDICES[None] - 1, X),
    lambda: functional.nll_loss(X, INDICES),
    lambda: functional.nll_loss(X, INDICES[:3]),
    lambda: functional.pad(X[None], (5, 5), "reflect"),
    lambda: functional.max_pool2d(X[None], 2, padding=2),
    lambda: functional.avg_pool2d(X[None], 7),
    lambda: functional.avg_pool2d(X[None], 2, divisor_override=0),
    lambda: functional.interpolate(X[None, None], (0, 3)),
    lambda: functional.conv1d(X[None], torch.ones(2, 8, 3)),
    lambda: functional.conv1d(X[None], torch.ones(2, 9, 3).double()),
    lambda: functional.batch_norm(X, X[0, :4], X[0]),
    lambda: functional.grid_sample(X[None, None], torch.ones(1, 4, 4, 3)),
    lambda: torch.linalg.inv(torch.ones(9, 2, 2)),
]


@pytest.mark.parametrize("invalid_call", INVALID_CALLS)
def test_torch_errors_keep_their_type_and_text(invalid_call):
    errors = []
    for mode in ("off", "repair"):
        with bigsafe.override(mode=mode, limit=10), pytest.raises(Exception) as exc_info:  # noqa: PT011
            invalid_call()
        errors.append((exc_info.type, str(exc_info.value)))
    assert errors[0] == errors[1]


def test_in_place_repair_increments_the_version_once():
    x = torch.ones(9, 5)
    with bigsafe.override(limit=10):
        assert x.cumsum_(1) is x
    assert x._version == 1


def test_guard_keeps_no_tensor_alive():
    index = torch.arange(3)
    reference = weakref.ref(index)
    torch.ones(4).index_put_((index,), torch.ones(3), accumulate=True)
    del index
    gc.collect()
    assert reference() is None
