"""The same program, with `import bigsafe` added."""

from large_stride import asgi, wsgi  # noqa: F401

import bigsafe  # noqa: F401
