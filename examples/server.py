"""An embedding server on MiniLM. It needs fastapi, uvicorn, prometheus-client and tokenizers.

    uvicorn server:app --app-dir examples

An oversized request is repaired. In strict mode, or with ``?strict=true``, it gets a 413.
"""

import threading
from typing import Annotated

import numpy as np
import onnxruntime
import prometheus_client
from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bigsafe
from bigsafe.prometheus import Collector

MODEL = "Xenova/all-MiniLM-L6-v2"
session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_padding()
tokenizer.enable_truncation(512)
prometheus_client.REGISTRY.register(Collector())
# The runtime's arena keeps its peak memory, so the number of concurrent runs is bounded.
run_semaphore = threading.Semaphore(2)
app = FastAPI()


@app.post("/embed")
def embed_texts(
    texts: Annotated[list[str], Body(min_length=1)], strict: bool = False
) -> list[list[float]]:
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([text.ids for text in encoded], np.int64)
    mask = np.array([text.attention_mask for text in encoded], np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    with bigsafe.override(mode="strict" if strict else None), run_semaphore:
        (states,) = session.run(None, feeds)
    sums = np.einsum("bsd,bs->bd", states, mask.astype(np.float32))
    return (sums / mask.sum(1)[:, None]).tolist()


@app.exception_handler(bigsafe.IndexOverflowError)
def handle_overflow(request: Request, error: bigsafe.IndexOverflowError) -> Response:
    # The error message contains server paths, which clients must not see.
    return JSONResponse({"detail": "Send fewer or shorter texts."}, 413)


@app.get("/metrics")
def get_metrics() -> Response:
    media_type = prometheus_client.CONTENT_TYPE_LATEST
    return Response(prometheus_client.generate_latest(), media_type=media_type)
