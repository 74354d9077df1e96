"""What structs use to describe a hand-written file. `yamlfile` reads the file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated

import msgspec

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?)\s*(?:([kKMGT])(i?)B|B?)")


class InvalidError(ValueError):
    """Raised by `__post_init__`. `where` leads, by keys and indexes, to the value at fault."""

    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where = where


@contextmanager
def at(*where: str | int) -> Iterator[None]:
    """Blames any ValueError on the value that `where` leads to."""
    try:
        yield
    except ValueError as error:
        raise InvalidError(str(error), *where, *getattr(error, "where", ())) from None


def parse_size(value: str) -> int:
    match = _SIZE.fullmatch(value)
    if not match or ("." in match[1] and not match[2]):
        raise ValueError(f"{value!r} is not a size: write it like 4096, 16 kB or 1.5 GiB")
    power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_listen_address(value: str) -> tuple[str, int]:
    host, _, port = value.rpartition(":")
    if not (host := host.strip("[]")) or not re.fullmatch("[0-9]{1,5}", port) or int(port) >> 16:
        raise ValueError(f"{value!r} is not ADDR:PORT, such as 127.0.0.1:7380 or [::]:7380")
    return host, int(port)


Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1, extra={"parse": parse_size})]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
