"""What miraged's own processes do first: quick imports, on one heap."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from miraged import heap


@contextlib.contextmanager
def importing() -> Iterator[None]:
    # Where it is installed, structlog spends 25 ms importing it for a renderer that is never used.
    sys.modules["rich"] = None  # type: ignore[assignment]
    heap.share()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
