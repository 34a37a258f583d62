"""The context guard on real llama-cpp-python, with a model that the test writes itself."""

import struct

import numpy as np
import pytest

import bigsafe
from bigsafe import policy
from bigsafe.planning.calls import Target
from bigsafe.settings import Settings
from bigsafe_shims.ggml import bindings
from bigsafe_shims.ggml import llama_hooks as shim

WIDTH, VOCABULARY_SIZE, TRAINING_CONTEXT_LENGTH = 64, 32, 2**20


@pytest.mark.parametrize(
    ("context", "device", "flagged_on", "passes_on"),
    [
        (shim.ContextSizes(176384, 8192, has_indexer=True), "cuda", "0.15.2", "0.15.3"),
        (shim.ContextSizes(262144, 8192, has_indexer=True), "cuda", "0.15.3", "0.16.0"),
        (shim.ContextSizes(524288, 8192), "cuda", "0.15.3", "0.16.0"),
        (shim.ContextSizes(2**20, 2048), "cuda", "0.0.6191", "1.0.0"),
        (shim.ContextSizes(2**20, 2048), "cpu", "0.15.2", "0.15.3"),
    ],
)
def test_versions(context, device, flagged_on, passes_on):
    def check_version(version):
        call = context.describe(Target("ggml", version, device))
        return policy.check_calls([call], Settings(), lambda: None)

    with pytest.raises(bigsafe.IndexOverflowError):
        check_version(flagged_on)
    assert check_version(passes_on) is None


def write_gguf(path, **extra_metadata):
    """Write a one-layer llama, with random weights and no tokenizer."""

    def encode_string(value):
        return struct.pack("<Q", len(value)) + value.encode()

    def encode_entry(key, value):
        formats = {int: "<II", float: "<If"}
        if isinstance(value, str):
            return encode_string(key) + struct.pack("<I", 8) + encode_string(value)
        return encode_string(key) + struct.pack(
            formats[type(value)], 4 if type(value) is int else 6, value
        )

    sizes = {
        "context_length": TRAINING_CONTEXT_LENGTH,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": 1,
        "vocab_size": VOCABULARY_SIZE,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    metadata = {"general.architecture": "llama", "tokenizer.ggml.model": "no_vocab"}
    metadata |= {f"llama.{key}": value for key, value in (sizes | extra_metadata).items()}
    square = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in square}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (WIDTH,))
    shapes["token_embd"] = (WIDTH, VOCABULARY_SIZE)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(metadata))
    header += b"".join(encode_entry(*pair) for pair in metadata.items())
    data = b""
    for name, shape in shapes.items():
        header += encode_string(f"{name}.weight")
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(data))
        data += np.random.default_rng(len(data)).normal(size=shape).astype("<f4").tobytes()
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return str(path)


@pytest.fixture
def llama_cpp():
    return pytest.importorskip("llama_cpp", reason="needs llama-cpp-python, from .ci/native")


@pytest.fixture
def model_loader(llama_cpp, tmp_path):
    def load_model(metadata=(), **options):
        path = write_gguf(tmp_path / "tiny.gguf", **dict(metadata))
        return llama_cpp.Llama(path, verbose=False, n_threads=1, n_threads_batch=1, **options)

    return load_model


@pytest.fixture
def affected_release(llama_cpp):
    """For the CPU. On a fixed release, the oversized contexts would really be allocated."""
    version = bindings.get_version(llama_cpp.llama_cpp._lib)
    if tuple(map(int, version.split(".")[:3])) >= (0, 15, 3):
        pytest.skip("needs llama-cpp-python 0.3.31 or older")


def compute_logits(llama):
    llama.eval([1, 2, 3])
    return llama.scores[:3].copy()


def test_ordinary_context_is_unchanged(model_loader, events):
    with bigsafe.override(mode="off"):
        expected = compute_logits(model_loader(logits_all=True))
    assert expected.any()
    with bigsafe.override(mode="strict"):
        np.testing.assert_array_equal(compute_logits(model_loader(logits_all=True)), expected)
    assert events == []
    guard = bigsafe.status().guards["llama.cpp"]
    assert (guard.state, guard.gaps) == ("guarded", ())


@pytest.mark.parametrize(("n_ctx", "max_ubatch"), [(262144, 8191), (262000, 8191), (0, 2047)])
def test_oversized_context_is_refused(n_ctx, max_ubatch, model_loader, affected_release, events):
    with pytest.raises(bigsafe.IndexOverflowError, match=f"n_ubatch that fits is {max_ubatch} "):
        model_loader(n_ctx=n_ctx, n_batch=8192, n_ubatch=8192)
    assert [(event.op, event.action) for event in events] == [("llama.context", "raised")]


def test_reported_context_is_refused_on_cuda_for_a_model_with_an_indexer(
    model_loader, affected_release, monkeypatch
):
    monkeypatch.setattr(bindings, "parse_device_name", lambda name: "cuda")
    with pytest.raises(bigsafe.IndexOverflowError, match=r"(?s)loop index.*that fits is 8116 "):
        model_loader({"attention.indexer.top_k": 8}, n_ctx=176384, n_batch=8192, n_ubatch=8192)


@pytest.mark.parametrize(
    "overrides",
    [
        {"n_ctx": 1000, "n_batch": 64, "n_ubatch": 512},
        {"n_ctx": 2048, "n_batch": 128, "n_ubatch": 0},
        {"n_ctx": 256, "n_batch": 2048, "n_ubatch": 512},
        {"n_ctx": 2048, "n_ubatch": 64, "n_seq_max": 4, "kv_unified": False},
        {"n_ctx": 2048, "n_ubatch": 64, "n_seq_max": 4, "kv_unified": True},
    ],
)
@pytest.mark.parametrize("name", ["llama_init_from_model", "llama_new_context_with_model"])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_sizes_match_those_that_llama_cpp_resolves(
    name, overrides, llama_cpp, model_loader, events
):
    llama, params = model_loader(), llama_cpp.llama_context_default_params()
    for key, value in overrides.items():
        setattr(params, key, value)
    with bigsafe.override(mode="report", limit=4096):
        context = getattr(llama_cpp, name)(llama.model, params)
    streams = 1 if params.kv_unified else params.n_seq_max
    mask = llama_cpp.llama_n_ubatch(context), llama_cpp.llama_n_ctx(context) // streams
    llama_cpp.llama_free(context)
    assert [(event.action, event.shapes) for event in events] == [("reported", (mask,))]


def test_allowed_context_is_created_and_its_scores_are_recorded_as_unchecked(
    model_loader, monkeypatch
):
    monkeypatch.setattr(bindings, "parse_device_name", lambda name: "cuda")
    monkeypatch.setitem(
        bigsafe.guard_status.statuses, "llama.cpp", bigsafe.status().guards["llama.cpp"]
    )
    with bigsafe.override(limit=4096, allow="llama.context"):
        assert model_loader().n_ctx() == 512
    assert "attention scores" in bigsafe.status().guards["llama.cpp"].gaps[-1]
