"""The check that a compiled graph calls before a launch, if a quantity exceeds the limit."""

import torch

from bigsafe import policy, settings
from bigsafe.planning.calls import Call, Operand, Target

KERNEL_OP = "inductor.kernel"
TEMPLATE_OP = "inductor.template"


def is_repair_enabled(op: str = KERNEL_OP) -> bool:
    """Return whether code for `op` gets 64-bit arithmetic under the current settings.

    It does in strict mode too: the runtime check refuses the call, and the code remains valid for
    a later call in repair mode.
    """
    current = settings.get_settings()
    return current.mode in ("repair", "strict") and not current.allows([op])


def check_overflow(op: str, device: str, label: str, value: int, is_widened: bool) -> None:
    current = settings.get_settings()
    if current.mode == "off":
        return
    target = Target("torch", torch.__version__.partition("+")[0], device)
    call = Call(op, target, (Operand.create(label, (int(value),), 4),), ())
    if is_widened:
        repair, hint = policy.Repair("rerouted", lambda: None), "Smaller sizes or values fit."
    else:
        repair = None
        hint = "It was compiled while repairs were off. torch.compiler.reset() discards it."
    policy.check_calls([call], current, lambda: repair, lambda: hint)
