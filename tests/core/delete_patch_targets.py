"""Deletes each patch target of one guard in turn, and prints what installing the guard then does.

Run with BIGSAFE_MODE=off and the guard's name as the argument. Each target gets a forked process.
"""

import inspect
import json
import os
import sys
from contextlib import suppress
from importlib import import_module

import bigsafe
from bigsafe import guard_status, instrumentation
from bigsafe.patching import IncompatibleRuntimeError, Patch, resolve_owner


def read_target(patch):
    with suppress(AttributeError, KeyError, IncompatibleRuntimeError):
        owner, name = resolve_owner(patch)
        if patch.key is not None:
            return owner[name]
        return (inspect.getattr_static if isinstance(owner, type) else getattr)(owner, name)
    return None


def delete_target(patch):
    """Where the target is inherited or its type is immutable, delete the object that holds it."""
    owner, name = resolve_owner(patch)
    with suppress(AttributeError, TypeError):
        owner.__delitem__(name) if patch.key is not None else delattr(owner, name)
    if read_target(patch) is not None:
        delete_target(Patch(patch.target.rpartition(".")[0], patch.build_replacement))


def install_without(deleted, patches, guard_name):
    delete_target(deleted)
    originals = list(map(read_target, patches))
    bigsafe.configure(mode="repair")
    pairs = zip(patches, originals, strict=True)
    return {
        "target": deleted.target,
        "patched": [str(patch) for patch, original in pairs if read_target(patch) is not original],
        **bigsafe.status().guards[guard_name]._asdict(),
    }


if __name__ == "__main__":
    guard_name = sys.argv[1]
    import_module(guard_status.GUARD_SPECS[guard_name].trigger)
    patches = instrumentation.declare_guard(guard_name).patches
    for patch in patches:
        if not (process_id := os.fork()):
            print(json.dumps(install_without(patch, patches, guard_name)), flush=True)
            os._exit(0)
        assert os.waitpid(process_id, 0)[1] == 0
