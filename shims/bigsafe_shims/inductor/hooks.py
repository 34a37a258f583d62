"""The guard for the code that `torch.compile` generates.

Only `declare_shim` imports Inductor's modules, so that importing this package cannot install the
guard while one of its own modules is partially imported.
"""

from importlib import import_module
from types import ModuleType

from bigsafe.patching import Shim

GUARD_NAME = "torch.compile"
_PATCH_MODULES = (
    "caches",
    "launches",
    "expressions",
    "values",
    "wraparound",
    "long_axes",
    "cpu_vectors",
    "templates",
    "user_kernels",
)
_REQUIRED_NAMES = [
    f"torch._inductor.{name}"
    for name in (
        "index_propagation:IndexPropagation.fallback",
        "lowering:slice_scatter",
        "lowering:unsqueeze",
        "runtime.triton_heuristics:GridExpr.eval_slow",
        "sizevars:SizeVarAllocator.guard_or_false",
        "sizevars:SizeVarAllocator.optimization_hint",
        "sizevars:SizeVarAllocator.remove_precomputed_replacements",
    )
]


def declare_shim(module: ModuleType) -> Shim:
    modules = {name: import_module(f"{__package__}.patches.{name}") for name in _PATCH_MODULES}
    return Shim(
        "Inductor's kernels and templates get 64-bit arithmetic where 32 bits can overflow. "
        "Code that was compiled ahead of time, such as an AOTInductor package, is not checked.",
        [patch for patch_module in modules.values() for patch in patch_module.PATCHES],
        _REQUIRED_NAMES,
        modules["caches"].track_precompiled_code,
    )
