"""The base class of the log's events. `formats/events.py` defines each of them."""

from msgspec import Struct


class Event(Struct, frozen=True):
    """One line of the log. A subclass's name is the verb, and its fields are the line's keys."""
