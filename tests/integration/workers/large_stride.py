"""A program that never imports bigsafe. Unguarded, torch returns a wrong result: [1, 1]."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch


def compute_cummax():
    x = torch.empty_strided((2,), (2**32,), dtype=torch.uint8)
    x[0], x[1] = 1, 2
    return x.cummax(0).values.tolist()


def capture_outcome(function):
    try:
        return function()
    except OverflowError as error:
        class_names = [cls.__name__ for cls in type(error).__mro__]
        return ["IndexOverflowError" in class_names, error.event.op, error.event.value, str(error)]


def wsgi(environment, start_response):
    start_response("200 OK", [])
    return [json.dumps([os.getpid(), compute_cummax()]).encode()]


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send(
        {"type": "http.response.body", "body": json.dumps([os.getpid(), compute_cummax()]).encode()}
    )


def run_in_pool(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return capture_outcome(pool.submit(compute_cummax).result)


def run_in_ray():
    import ray

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 * 2**20)
    return capture_outcome(lambda: ray.get(ray.remote(compute_cummax).remote()))


if __name__ == "__main__":
    launcher = sys.argv[1]
    runners = {"inline": compute_cummax, "ray": run_in_ray}
    result = runners[launcher]() if launcher in runners else run_in_pool(launcher)
    os.write(1, f"result {json.dumps(result)}\n".encode())  # One write, as ranks share the pipe.
