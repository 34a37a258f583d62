"""Repairs of particular forms of node equal the runtime's own result."""

import numpy as np
import onnx
import pytest

import bigsafe
from bigsafe_shims.onnxruntime.shape_inference.decompositions import format_float, format_integer
from tests.support.onnx_models import (
    assert_repair_matches,
    build_dynamic_model,
    build_model,
    create_random_array,
    create_session,
)


def draw_integers(high, *shape, dtype=np.uint8):
    return np.random.default_rng(len(shape)).integers(0, high, shape).astype(dtype)


def test_gather_elements_from_the_first_row_of_an_oversized_table(events):
    x = np.zeros((2_097_160, 1024), np.uint8)  # Untouched pages take no memory.
    x[0, :3] = 1, 2, 3
    feeds = {"x": x, "indices": np.array([[0, 1, 2]])}
    (y,) = create_session(
        build_dynamic_model("y = GatherElements<axis = 1>(x, indices)", feeds)
    ).run(None, feeds)
    assert y.tolist() == [[1, 2, 3]]
    assert [event.action for event in events] == ["rerouted"]


@pytest.mark.parametrize("shape", [(1, 3), (5, 3), (40, 3), (40, 0)])
def test_gather_elements_with_indices_for_some_rows(shape):
    feeds = {
        "x": create_random_array(40, 8),
        "indices": draw_integers(16, *shape, dtype=np.int32) - 8,
    }
    model = create_session(build_dynamic_model("y = GatherElements<axis = 1>(x, indices)", feeds))
    assert_repair_matches(model, feeds, limit=100)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "zero_shape"),
    [
        ((64, 2, 47), (47, 100), (100,)),
        ((47,), (47, 100), (100,)),
        ((8, 2, 47), (8, 47, 20), (8, 1, 20)),
    ],
)
def test_integer_matmul_with_per_column_zero_points(a_shape, b_shape, zero_shape):
    feeds = {"a": draw_integers(255, *a_shape), "b": draw_integers(127, *b_shape)}
    feeds["zero"] = draw_integers(127, *zero_shape)
    model = create_session(build_dynamic_model('y = MatMulInteger(a, b, "", zero)', feeds))
    assert_repair_matches(model, feeds, limit=4096)


@pytest.mark.parametrize("filter_value", [float(np.finfo(np.float32).min), -np.inf, -1e9, -3.0])
@pytest.mark.parametrize("mask", [[40], [40, 7], [[1] * 40 + [0] * 24]])
def test_float16_attention_with_a_padding_mask(filter_value, mask):
    feeds = {"x": create_random_array(1, 64, 8).astype(np.float16), "mask": np.int32(mask)}
    weights = {
        "w": create_random_array(8, 24).astype(np.float16) / 3,
        "b": create_random_array(24).astype(np.float16),
    }
    proto = build_dynamic_model(
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b, mask)", feeds, **weights
    )
    proto.graph.node[0].attribute.append(
        onnx.helper.make_attribute("mask_filter_value", filter_value)
    )
    (y,) = assert_repair_matches(create_session(proto), feeds, limit=4096, tolerance=4e-3)
    assert np.isfinite(y).all()


def test_decomposition_source_accepts_only_numbers():
    for value in (np.inf, -np.inf, np.nan, float(np.finfo(np.float32).min), 0.1):
        node = onnx.parser.parse_node(f"y = Constant<value_float = {format_float(value)}>()")
        np.testing.assert_equal(node.attribute[0].f, np.float32(value))
    assert float(format_float(1e-45)) == 0
    for format_number in (format_float, format_integer):
        with pytest.raises(TypeError, match="expected a"):
            format_number("1>() y = Abs(x)")


def test_embedding_counts_only_the_ones_in_its_mask():
    feeds = {
        "ids": draw_integers(9, 1, 40, dtype=np.int32),
        "mask": draw_integers(3, 1, 40, dtype=np.int32),
    }
    weights = {
        "words": create_random_array(9, 8),
        "positions": create_random_array(40, 8),
        "gamma": create_random_array(8),
    }
    body = """y, y1 = com.microsoft.EmbedLayerNormalization(
        ids, "", words, positions, "", gamma, gamma, mask)"""
    assert_repair_matches(
        create_session(build_dynamic_model(body, feeds, **weights)), feeds, limit=100
    )


def test_stage_declares_the_static_shapes_that_an_op_needs():
    feeds = {"ids": draw_integers(9, 1, 4, dtype=np.int32), "x": create_random_array(1, 500)}
    weights = {"words": create_random_array(9, 8), "gamma": create_random_array(8)}
    body = """y1 = Softmax(x)
        y, count = com.microsoft.EmbedLayerNormalization(ids, "", words, words, "", gamma, gamma)"""
    assert_repair_matches(
        create_session(build_dynamic_model(body, feeds, **weights)), feeds, limit=100
    )


def test_node_of_an_unrequested_output_is_not_run_on_chunks():
    feeds = {"x": create_random_array(60, 4)}
    model = create_session(build_dynamic_model("y = Floor(x)  y1 = Gather(y, row)", feeds, row=59))
    assert_repair_matches(model, feeds, limit=100, output_names=["y"])


def test_fed_expand_target_is_not_used_as_the_chunk_shape():
    model = create_session(
        build_model("(float[B,N] x, int64[2] size) => (y) { y = Expand(x, size) }")
    )
    assert_repair_matches(
        model, {"x": create_random_array(30, 8), "size": np.array([30, 8])}, limit=100
    )


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ('y = Pad<mode = "reflect">(x, pads)', {"pads": [3, 0, -2, 0]}),
        ('y = Resize<axes = [1]>(x, "", "", sizes)', {"sizes": [7]}),
    ],
)
def test_tiles_of_padded_and_resized_axes(body, constants):
    feeds = {"x": create_random_array(23, 4)}
    assert_repair_matches(
        create_session(build_dynamic_model(body, feeds, **constants)), feeds, limit=19
    )


def test_resize_keeps_the_axes_that_its_sizes_list_unsplit():
    feeds = {"x": create_random_array(30, 20, 4)}
    model = create_session(
        build_dynamic_model('y = Resize<axes = [2, 0]>(x, "", "", sizes)', feeds, sizes=[8, 30])
    )
    assert_repair_matches(model, feeds, limit=1000)


@pytest.mark.parametrize(("shape", "scales"), [((21, 25), [3, 2]), ((40, 8, 20), [1, 3, 0.7])])
def test_integer_interpolation_has_the_same_rounding_errors(shape, scales):
    feeds = {"x": draw_integers(255, *shape, dtype=np.int32)}
    body = 'y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, "", s)'
    model = create_session(build_dynamic_model(body, feeds, s=np.float32(scales)))
    assert_repair_matches(model, feeds, limit=1500)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_dynamic_quantization_of_a_non_finite_value(non_finite):
    feeds = {"x": create_random_array(300)}
    feeds["x"][0] = non_finite
    feeds["x"][1:40] /= 10
    assert_repair_matches(
        create_session(build_dynamic_model("y, y1, y2 = DynamicQuantizeLinear(x)", feeds)),
        feeds,
        limit=100,
    )


def test_small_feed_with_no_finite_result_does_not_prevent_a_repair():
    text = "(float[N] x, float[1] a) => (y, z) { y = Relu(x)  r = Sqrt(a)  z = Reciprocal(r) }"
    for a in (-1, 0):
        assert_repair_matches(
            create_session(build_model(text)),
            {"x": create_random_array(99), "a": np.float32([a])},
            limit=10,
        )


def test_stage_does_not_fuse_a_transpose_that_the_users_session_keeps():
    text = """(float[19,33] x, float[19] v) => (t, y) {
        t = Transpose<perm = [1, 0]>(x)  y = MatMul(t, v) }"""
    feeds = {"x": create_random_array(19, 33), "v": create_random_array(19)}
    assert_repair_matches(create_session(build_model(text)), feeds, limit=200, output_names=["y"])


def test_seeded_dropout_is_not_split():
    feeds = {"x": create_random_array(40, 8)}
    constants = {"ratio": np.float32(0.5), "training": True}
    model = create_session(
        build_dynamic_model("y = Dropout<seed = 1>(x, ratio, training)", feeds, **constants)
    )
    with bigsafe.override(limit=100), pytest.raises(bigsafe.IndexOverflowError):
        model.run(None, feeds)


def test_scaled_integer_matmul_is_split_along_its_batched_weights():
    feeds = {"a": draw_integers(255, 9, 4, 6), "b": draw_integers(127, 9, 6, 5)}
    feeds |= {
        "row_scales": create_random_array(9, 4, 1),
        "column_scales": create_random_array(9, 1, 5),
    }
    body = "y = com.microsoft.MatMulIntegerToFloat(a, b, row_scales, column_scales)"
    assert_repair_matches(
        create_session(build_dynamic_model(body, feeds)), feeds, limit=100, tolerance=0.05
    )


@pytest.mark.parametrize(
    ("body", "feeds"),
    [
        (
            "y = com.microsoft.FusedMatMul<transA = 1>(a, b)",
            {"a": create_random_array(40, 9), "b": create_random_array(40)},
        ),
        (
            'y = com.microsoft.MatMulIntegerToFloat(a, b, s, t, "", "", t)',
            {
                "a": draw_integers(9, 8, 9),
                "b": draw_integers(9, 9, 33),
                "s": create_random_array(8, 1),
                "t": create_random_array(33),
            },
        ),
        (
            'y = com.microsoft.DynamicQuantizeMatMul(a, b, t, "", t)',
            {
                "a": create_random_array(9, 4, 2),
                "b": draw_integers(9, 9, 2, 33),
                "t": create_random_array(33),
            },
        ),
    ],
)
def test_matmul_whose_kernel_deviates_from_its_specification_is_refused(body, feeds):
    with bigsafe.override(limit=200), pytest.raises(bigsafe.IndexOverflowError):
        create_session(build_dynamic_model(body, feeds)).run(None, feeds)


def test_mean_of_an_empty_tensor_is_not_rerouted_to_nan():
    feeds = {"x": np.empty((0, 1, 8, 4, 2), np.float32)}
    model = create_session(build_dynamic_model("y = ReduceMean(x, axes)", feeds, axes=range(5)))
    assert model.run(None, feeds)[0].item() == 0
    with bigsafe.override(limit=4), pytest.raises(bigsafe.IndexOverflowError, match="no repair"):
        model.run(None, feeds)
