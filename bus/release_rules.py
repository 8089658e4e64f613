"""Release rules, such as `archive and (mirror or cloud)` or `2 of (a, b, c)`."""

from collections.abc import Set
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from bus.errors import BusError

if TYPE_CHECKING:
    from lark import Lark

_GRAMMAR = r"""
    ?any: all ("or"i all)*
    ?all: term ("and"i term)*
    ?term: NAME | "(" any ")" | NAME "of"i "(" any ("," any)* ")" -> some
    NAME: /[A-Za-z0-9][A-Za-z0-9_.-]*/i
    %ignore /\s+/
"""
_LONGEST = 1000


class Rule(Struct, frozen=True):
    """A condition on which sinks hold a file. It is true if `needed` of its parts are."""

    needed: int
    parts: tuple["Rule | str", ...]

    def holds(self, sinks: Set[str]) -> bool:
        held = (p.holds(sinks) if isinstance(p, Rule) else p in sinks for p in self.parts)
        return sum(held) >= self.needed

    def without(self, sinks: Set[str]) -> "Rule | None":
        """The rule as if it had never named those sinks, or None if nothing is left of it.

        Unlike a receipt, removing a sink never makes a part true.
        """
        parts = (p.without(sinks) if isinstance(p, Rule) else p for p in self.parts)
        left = tuple(part for part in parts if part and part not in sinks)
        return Rule(min(self.needed, len(left)), left) if left else None

    def names(self) -> set[str]:
        return {name for p in self.parts for name in (p.names() if isinstance(p, Rule) else [p])}


def parse(text: str) -> Rule:
    from lark import LarkError

    if len(text) > _LONGEST or text.count("(") > 50:
        raise BusError(f"a rule may have at most {_LONGEST:,} characters and 50 brackets")
    try:
        rule = _build(_parser().parse(text))
    except LarkError:
        examples = '"all", "a and (b or c)" or "2 of (a, b, c)"'
        raise BusError(f"{text!r} is not a rule. Write it like {examples}") from None
    return Rule(1, (rule,)) if isinstance(rule, str) else rule


@cache
def _parser() -> "Lark":
    from lark import Lark

    return Lark(_GRAMMAR, start="any", parser="lalr")


def _build(node: Any) -> Rule | str:
    if isinstance(node, str):
        return str(node)
    parts = tuple(map(_build, node.children))
    if node.data != "some":
        return Rule(1 if node.data == "any" else len(parts), parts)
    count, *choices = parts
    if len(set(choices)) < len(choices):
        raise BusError(f"`{count} of` names a sink twice, and one copy must not count as two")
    if not (isinstance(count, str) and count.isdigit() and 1 <= int(count) <= len(choices)):
        raise BusError(f"`{count} of` needs a number from 1 to {len(choices)}")
    return Rule(int(count), tuple(choices))
