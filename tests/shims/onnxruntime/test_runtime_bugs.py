"""ONNX Runtime's own bugs, reproduced without bigsafe. The fuzzer excludes these cases."""

import numpy as np
import pytest

import bigsafe
from fuzz.onnx_builder import IS_BEFORE_1_32
from tests.support.onnx_models import build_model, create_random_array, create_session


@pytest.fixture(autouse=True)
def disable_guards():
    with bigsafe.override(mode="off"):
        yield


def run_graph(text, feeds, opset=18, **weights):
    return create_session(build_model(text, opset, **weights)).run(None, feeds)


def test_maximum_depends_on_the_position_of_a_nan():
    results = set()
    for index in range(40):
        x = np.ones(40, np.float32)
        x[index] = np.nan
        (y,) = run_graph("(float[N] x) => (y) { y = ReduceMax(x) }", {"x": x})
        results.add(str(y.item()))
    assert results == {"1.0", "nan"}


def test_integer_product_with_empty_inner_axis_is_left_unwritten():
    model = create_session(
        build_model("(uint8[M,K] a, uint8[K,N] b) => (y) { y = MatMulInteger(a, b) }")
    )
    binding, y = model.io_binding(), np.full((4, 4), 7, np.int32)
    binding.bind_cpu_input("a", np.zeros((4, 0), np.uint8))
    binding.bind_cpu_input("b", np.zeros((0, 4), np.uint8))
    binding.bind_output("y", "cpu", 0, np.int32, y.shape, y.ctypes.data)
    model.run_with_iobinding(binding)
    assert (y == 7).all()


def test_attention_misplaces_present_keys_that_are_narrower_than_values():
    text = """(float[B,S,1] x) => (y, present) {
        y, present = com.microsoft.Attention<num_heads = 1, qkv_hidden_sizes = [2, 2, 3]>(x, w, b)
    }"""
    x = np.float32([[[1], [2]]])
    _, present = run_graph(text, {"x": x}, w=np.ones((1, 7), "f4"), b=np.zeros(7, "f4"))
    assert present.shape == (2, 1, 1, 2, 3)
    assert present[0, 0, 0, 0].tolist() == [1, 1, 2]  # The 2 belongs to the second token.


def test_resize_spreads_non_finite_values_along_an_unscaled_axis():
    text = '(float[2,1] x) => (y) { y = Resize<mode = "linear">(x, "", scales) }'
    (y,) = run_graph(text, {"x": np.float32([[1], [np.inf]])}, scales=np.float32([1, 2]))
    assert np.isnan(y[0]).all()


def test_layer_norm_drops_the_axes_of_double_statistics():
    def get_mean_shape(stash_type):
        text = f"""(float[] x) => (y, mean) {{
            y, mean = LayerNormalization<axis = 0, stash_type = {stash_type}>(x, x) }}"""
        return run_graph(text, {"x": create_random_array(3, 4)}, opset=14)[1].shape

    assert (get_mean_shape(1), get_mean_shape(11)) == ((1, 1), ())


def test_integer_power_that_overflows_depends_on_the_shape_of_the_exponent():
    text, x = "(int32[N] x, int32[M] p) => (y) { y = Pow(x, p) }", np.int32([5000, 5000])
    broadcast, elementwise = (run_graph(text, {"x": x, "p": np.int32(p)}) for p in ([3], [3, 3]))
    assert broadcast[0][0] != elementwise[0][0]


def test_double_log_softmax_ignores_a_nan_sum():
    (y,) = run_graph("(double[N] x) => (y) { y = LogSoftmax(x) }", {"x": np.array([1, 0, np.nan])})
    assert y[0] > 0


def test_mean_of_layer_norm_depends_on_the_position_of_inf():
    text = "(float[M,N] x) => (y, mean) { y, mean = LayerNormalization(x, scale) }"
    x = np.float32([[np.inf, 1, 1], [1, 1, np.inf]])
    _, mean = run_graph(text, {"x": x}, scale=create_random_array(3))
    np.testing.assert_equal(mean, [[np.nan], [np.inf]])


def test_transpose_that_is_fused_into_a_matrix_vector_product_is_ignored():
    text = "(float[M,N] x, float[M] v) => (y) { t = Transpose<perm = [1, 0]>(x)  y = MatMul(t, v) }"
    x, v = np.float32([[1, 2], [3, 4]]), np.float32([1, 0])
    assert run_graph(text, {"x": x, "v": v})[0].tolist() == (x @ v).tolist() != (x.T @ v).tolist()


def test_integer_sum_past_the_precision_of_double_is_rounded():
    (y,) = run_graph("(int64[N] x) => (y) { y = ReduceMean(x) }", {"x": np.full(2, 2**60 + 1)})
    assert y.item() == 2**60


def test_instance_norm_turns_an_infinite_scale_into_nan():
    text = "(float[1,1,2] x) => (y) { y = InstanceNormalization(x, scale, bias) }"
    weights = {"scale": np.float32([np.inf]), "bias": np.float32([0])}
    (y,) = run_graph(text, {"x": np.float32([[[1, 3]]])}, **weights)
    assert np.isnan(y).all()  # By the definition, it is [-inf, inf].


@pytest.mark.skipif(not IS_BEFORE_1_32, reason="fixed in onnxruntime 1.32")
def test_empty_reduction_ignores_negative_axes():
    text = "(float[] x) => (y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    assert run_graph(text, {"x": create_random_array(0, 3)}, axes=[-1])[0].shape == (0, 3)


@pytest.mark.skipif(not IS_BEFORE_1_32, reason="fixed in onnxruntime 1.32")
def test_pad_reads_out_of_bounds_when_it_wraps_more_than_once():
    text = '(float[] x) => (y) { y = Pad<mode = "wrap">(x, pads) }'
    x = create_random_array(4, 2)
    (y,) = run_graph(text, {"x": x}, opset=19, pads=[0, 3, 0, 0])
    assert not np.array_equal(y, np.pad(x, [(0, 0), (3, 0)], "wrap"))


def run_matmul_n_bits(attributes, weight_inputs="", extra_inputs="", bits=4):
    text = f"""(float[M,32] x {weight_inputs}) => (y) {{
        y = com.microsoft.MatMulNBits<K = 32, N = 1, bits = {bits}, block_size = 32 {attributes}>(
            x, w, scales {extra_inputs}) }}"""
    quantized = np.arange(4 * bits, dtype=np.uint8).reshape(1, 1, -1) * np.uint8(37)
    weights = {"scales": np.ones((1, 1), np.float32), "blocks": np.zeros(32, np.int32)}
    feeds = {"x": create_random_array(3, 32)}
    (feeds if weight_inputs else weights)["w"] = quantized
    return run_graph(text, feeds, **weights)[0]


def test_graph_differs_from_its_nodes_because_initializers_select_another_kernel():
    stored = run_matmul_n_bits(", accuracy_level = 4")
    fed = run_matmul_n_bits(", accuracy_level = 4", weight_inputs=", uint8[1,1,16] w")
    assert np.abs(stored - fed).max() > 1e-3


def test_matmul_n_bits_misreads_2_bit_weights_with_block_indices():
    reordered = run_matmul_n_bits("", extra_inputs=', "", blocks', bits=2)
    assert np.abs(reordered - run_matmul_n_bits("", bits=2)).max() > 1


def test_scores_of_a_fully_masked_row_are_rounded():
    text = """(float[1,8,8] x, int32[1] length) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x, "", length) }"""
    x = create_random_array(1, 8, 8)
    # Adding one penalty to every score of a row leaves the exact softmax unchanged.
    unmasked, masked = (run_graph(text, {"x": x, "length": np.int32([n])})[0] for n in (8, 0))
    assert 1e-5 < np.abs(masked - unmasked).max() < 1e-2


def test_optimizer_removes_an_expand_to_length_zero():
    text = "(float[2,N] x) => (y) { a = Abs(x)  b = Expand(a, size)  y = Neg(b) }"
    (y,) = run_graph(text, {"x": create_random_array(2, 1)}, size=[1, 0])
    assert y.shape == (2, 1)  # The specification and the kernel give (2, 0).
