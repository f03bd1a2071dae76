"""The messages that every contestant is given."""

import base64
import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable

from .events import click, event

# Keys count up from here and so have one length: the best case for a B-tree.
FIRST_KEY = 10 ** 11
PULL_BATCH = 100


def body(size: int, number: int = 0) -> str:
    """Random text, in which neither pglz nor lz4 finds anything to save."""
    return base64.b64encode(random.Random(number).randbytes(size)).decode()[:size]


@dataclass(frozen=True)
class Bodies:
    """A thousand different ones, which average about `size` bytes."""

    name: str
    size: int
    make: Callable[[int], str]
    sql_type: str = "text"
    remark: str = ""

    @cached_property
    def texts(self) -> list[str]:
        return [self.make(number) for number in range(1000)]

    @cached_property
    def typical(self) -> str:
        """For a client that sends the same body every time."""
        return min(self.texts, key=lambda text: abs(len(text) - self.size))


ORDERS = Bodies("orders", 930, event)
JSONB_ORDERS = replace(ORDERS, name="jsonb_orders", sql_type="jsonb", remark=" as jsonb")
CLICKS = Bodies("clicks", 100, click)


@dataclass(frozen=True)
class Load:
    """Each of `clients` sends `batch` bodies a transaction."""

    batch: int
    bodies: Bodies
    clients: int = 1

    @property
    def size(self) -> int:
        return self.bodies.size

    @property
    def messages(self) -> int:
        return self.batch * self.clients

    @property
    def footprint(self) -> int:
        """A generous guess at the memory that one transaction of each client fills."""
        return self.messages * 2 * (self.size + 200)

    @property
    def size_text(self) -> str:
        return f"{self.size} B"

    @property
    def clients_text(self) -> str:
        return f"{self.clients} client{'s' if self.clients > 1 else ''}"

    def __str__(self) -> str:
        return f"{self.batch:,} × {self.size_text}{self.bodies.remark} a transaction, {self.clients_text}"


LARGE = Load(1000, ORDERS)
SMALL = Load(1000, CLICKS)
SINGLE = Load(1, ORDERS, clients=16)
