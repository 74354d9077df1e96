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
        if "typing_extensions" not in sys.modules:
            _import_msgspec()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_msgspec() -> None:
    """Without typing_extensions, which costs 5 ms and adds nothing to Python 3.11 that we use."""
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    import msgspec  # noqa: F401

    del sys.modules["typing_extensions"]
