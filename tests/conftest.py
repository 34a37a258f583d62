import os
import subprocess
import sys
import textwrap

import pytest
import torch
from hypothesis import settings

import bigsafe
from bigsafe.eventlog import log_once

# huggingface_hub reads this at import, and a timeout above 2^31 ms overflows in the socket layer.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "120"
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")
torch.backends.cudnn.allow_tf32 = False  # Its rounding would differ between chunks.

_event_lists = []
bigsafe.on_event(lambda event: [event_list.append(event) for event_list in _event_lists])


@pytest.fixture(autouse=True)
def _reset_logged_messages():
    """Otherwise a warning that an earlier test caused would be missing from `caplog`."""
    log_once.cache_clear()


@pytest.fixture
def events():
    """The events emitted during this test."""
    _event_lists.append([])
    yield _event_lists[-1]
    _event_lists.pop()


@pytest.fixture
def python():
    """A function that runs `script` in a new interpreter, with `environment` variables added."""

    def run_script(script, check=True, **environment):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run_script
