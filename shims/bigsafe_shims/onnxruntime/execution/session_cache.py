"""Auxiliary sessions, with the options, providers and custom ops of the user's session."""

import threading

import onnxruntime

from bigsafe import settings
from bigsafe.bounded_cache import BoundedCache

from ..session_options import (
    EXTERNAL_DATA_DIRECTORY_KEY,
    GRAPH_CAPTURE_SUFFIXES,
    RESET_PROPERTIES,
    enables_graph_capture,
    get_session_config,
)
from .buffers import Session

_SESSION_CACHE_SIZE = 512
_build_lock = threading.Lock()


def _get_provider_options(session: Session) -> dict[str, dict[str, str]]:
    """Only some providers report their options."""
    reported, passed = session.get_provider_options(), get_session_config(session).provider_options
    return {ep: reported.get(ep) or {**passed.get(ep, {})} for ep in session.get_providers()}


def captures_graph(session: Session) -> bool:
    """A captured graph replays on the buffers and shapes of its first run."""
    return any(map(enables_graph_capture, _get_provider_options(session).values()))


class SessionCache:
    """Builds each model once. Repeated layers give identical subgraphs."""

    def __init__(self) -> None:
        self._sessions = BoundedCache[object, Session | None](_SESSION_CACHE_SIZE)

    def get(self, key: object) -> Session:
        return self._sessions.get(key)

    def has_failed(self, key: object) -> bool:
        return self._sessions.get(key, True) is None

    def build(
        self, session: Session, key: object, model: bytes, model_directory: str | None = None
    ) -> Session:
        with _build_lock:
            if self.get(key) is None:
                self._sessions[key] = None  # Remains None if the build fails.
                self._sessions[key] = _create_session(session, model, model_directory)
            return self._sessions[key]


def _create_session(session: Session, model: bytes, model_directory: str | None) -> Session:
    config = get_session_config(session)
    providers = [
        (name, {k: v for k, v in values.items() if not k.lower().endswith(GRAPH_CAPTURE_SUFFIXES)})
        for name, values in _get_provider_options(session).items()
    ]
    # A new copy of the options as they were when the session was created, without custom ops.
    options = session._sess.session_options
    for name, value in RESET_PROPERTIES.items():
        setattr(options, name, value)
    for path in config.custom_op_libraries:
        options.register_custom_ops_library(path)
    if model_directory:
        options.add_session_config_entry(EXTERNAL_DATA_DIRECTORY_KEY, model_directory)
    with settings.override_settings(mode="off"):
        return onnxruntime.InferenceSession(
            model,
            options,
            providers,
            disabled_optimizers=config.disabled_optimizers,
            enable_fallback=0,
            read_config_from_model=0,
        )
