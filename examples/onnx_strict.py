"""Refuses an oversized request before it runs, and prints the largest size that fits."""

import numpy as np
import onnx.parser
import onnxruntime

import bigsafe

MODEL = """<ir_version: 8, opset_import: ["": 17]>
scores (float[batch, 512, 8] x) => (float[batch, 512, 8] y) {
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    y = MatMul(weights, x)
}"""

session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
try:
    with bigsafe.override(mode="strict"):
        # The feed is only 160 MB, but its scores have 2.6 billion elements.
        session.run(None, {"x": np.zeros((10_000, 512, 8), np.float32)})
except bigsafe.IndexOverflowError as error:
    print(error)
