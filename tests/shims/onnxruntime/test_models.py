"""Real models match their unguarded results under a lowered limit."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import bigsafe
from tests.support.onnx_models import CPU, create_random_array

pytestmark = pytest.mark.filterwarnings("ignore")
parametrize_batch = pytest.mark.parametrize("batch", [1, 3])


def assert_matches_unguarded(model, feeds, limit, events, caplog, tolerance=1e-4):
    with bigsafe.override(limit=limit):
        actual = model.run(None, feeds)
    np.testing.assert_allclose(actual[0], model.run(None, feeds)[0], atol=tolerance, strict=True)
    assert [event.action in ("chunked", "rerouted") for event in events] == [True]
    assert [record for record in caplog.records if record.name == "bigsafe"] == []


@pytest.fixture(scope="module", params=["plain", "optimised", "fused", "quantised"])
def minilm(request, tmp_path_factory):
    name = "model_quantized" if request.param == "quantised" else "model"
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    output_path = str(tmp_path_factory.mktemp("minilm") / "model.onnx")
    if request.param == "fused":
        fused = optimize_model(path, "bert", num_heads=12, hidden_size=384, opt_level=0)
        assert fused.get_fused_operator_statistics()["Attention"] == 6
        fused.save_model_to_file(path := output_path)
    elif request.param == "optimised":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = output_path
        onnxruntime.InferenceSession(path, options, CPU)
        path = output_path
    return path, onnxruntime.InferenceSession(path, providers=CPU)


@pytest.mark.parametrize(("batch", "limit"), [(1, 2**20), (3, 2**20), (1, 100_000)])
def test_minilm(minilm, batch, limit, events, caplog):
    path, model = minilm
    tokens = np.random.default_rng(batch).integers(1000, 20000, (batch, 320))
    mask = np.arange(320) < np.array([[300], [320], [17]])[:batch]
    feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}
    types = {node_arg.name: node_arg.type[7:-1] for node_arg in model.get_inputs()}
    feeds = {name: feed.astype(types[name]) for name, feed in feeds.items()}
    tolerance = 1e-4
    # A rounding error can move a value to the next quantisation level, as the runtime's fusions do.
    if "quantized" in path:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        unfused = onnxruntime.InferenceSession(path, options, CPU).run(None, feeds)[0]
        tolerance += 1.5 * np.abs(unfused - model.run(None, feeds)[0]).max()
    assert_matches_unguarded(model, feeds, limit, events, caplog, tolerance)


def test_speech_whose_length_depends_on_data(events, caplog):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = onnxruntime.InferenceSession(hf_hub_download("rhasspy/piper-voices", voice))

    def synthesize_speech(length_scale):
        feeds = {
            "input": [list(range(1, 41))],
            "input_lengths": [40],
            "scales": [0, length_scale, 0],
        }
        return model.run(None, feeds)[0]

    with bigsafe.override(mode="off"):
        expected = synthesize_speech(1)
    with bigsafe.override(limit=2**21):
        np.testing.assert_array_equal(synthesize_speech(1), expected, strict=True)
        assert (events, caplog.records) == ([], [])
        with pytest.raises(bigsafe.IndexOverflowError, match="/dec/"):
            synthesize_speech(4)


def export_model(model, example, output_directory):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x).logits

    axes = {0: "batch"} | ({1: "length"} if example.dim() == 2 else {})
    options = {"input_names": ["x"], "dynamic_shapes": (axes,), "verbose": False}
    torch.onnx.export(Logits().eval(), (example,), output_directory / "model.onnx", **options)
    return onnxruntime.InferenceSession(output_directory / "model.onnx", providers=CPU)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(layer_type="basic", **sizes)
    )
    return export_model(model, torch.ones(2, 3, 224, 224), tmp_path_factory.mktemp("resnet"))


@parametrize_batch
def test_resnet(resnet, batch, events, caplog):
    assert_matches_unguarded(
        resnet, {"x": create_random_array(batch, 3, 224, 224)}, 2**17, events, caplog, 1e-3
    )


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, use_cache=False))
    return export_model(model, torch.ones(2, 9, dtype=torch.int64), tmp_path_factory.mktemp("gpt2"))


@parametrize_batch
def test_gpt2(gpt2, batch, events, caplog):
    tokens = np.random.default_rng(0).integers(0, 50257, (batch, 160))
    assert_matches_unguarded(gpt2, {"x": tokens}, 2**18, events, caplog)
