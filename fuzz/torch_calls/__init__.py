"""Random calls of the aten ops that have a rule and a CPU kernel."""

import warnings

from fuzz.torch_calls import indexing, linalg, misc, networks, planes
from fuzz.torch_calls.case import TorchCase
from fuzz.torch_calls.sampler import Sampler

GENERATORS = [
    generator
    for module in (indexing, linalg, misc, networks, planes)
    for generator, weight in module.GENERATOR_WEIGHTS.items()
    for _ in range(weight)
]


def generate_case(seed: int) -> TorchCase:
    sampler = Sampler(seed)
    with warnings.catch_warnings(action="ignore"):
        return TorchCase(sampler.choice(GENERATORS)(sampler), sampler)
