"""What makes the imports of miraged's own processes quick."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    # Where it is installed, structlog spends 25 ms importing it for a renderer that is never used.
    sys.modules["rich"] = None  # type: ignore[assignment]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
