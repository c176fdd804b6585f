"""Collects a grammar's rules, and writes those for sequences of members."""

from collections.abc import Sequence
from dataclasses import dataclass

BITS = 63  # llguidance gives a rule one word, in which it notes the members that have come


@dataclass(frozen=True)
class Brackets:
    opening: str
    separator: str
    closing: str


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, options: Sequence[str]) -> None:
        self.lines.append(f"{name}: " + "\n  | ".join(options))

    def rule(self, *options: str) -> str:
        return self._shared("r", "\n  | ".join(options))

    def terminal(self, expression: str) -> str:
        return self._shared("T", expression)

    def repeated(self, item: str, separator: str, least: int, most: int | None) -> str:
        """At least once."""
        more = f"({separator} {item})"
        if most is None:
            return f"{item} {more}{{{least - 1},}}" if least > 1 else f"{item} {more}*"
        return item if most == 1 else f"{item} {more}{{{max(least - 1, 0)},{most - 1}}}"

    def in_order(
        self, brackets: Brackets, members: Sequence[str], other: str | None, least: int, most: int | None
    ) -> str:
        """All of `members`, and then `other`, for a count from `least` to `most` in all."""
        fixed, room = f" {brackets.separator} ".join(members), None if most is None else most - len(members)
        if other and room != 0:
            rest = self.repeated(other, brackets.separator, least - len(members), room)
            fixed += f" ({brackets.separator if members else ''} {rest}){'' if least > len(members) else '?'}"
        return f"{brackets.opening} {fixed} {brackets.closing}"

    def in_any_order(
        self, brackets: Brackets, members: Sequence[tuple[str, bool]], other: str | None, required_in_order: bool
    ) -> str:
        """Each member, given with whether it is required, comes at most once, and `other` any number of times.

        Members are taken in groups of `BITS`, and the order is free within a group.
        """
        between = self.rule(f"({brackets.separator} {other})*") if other else ""
        first = then = brackets.closing
        for start in reversed(range(0, len(members), BITS)):
            group = members[start : start + BITS]
            required, optional = ([text for text, needed in group if needed == want] for want in (True, False))
            after = [f"bit_set({bit - 1})" if required_in_order and bit else "" for bit in range(len(required))]
            choices = [*zip(required, after, strict=True), *((text, "") for text in optional)]
            pick, then = self._picking(brackets, choices, between, then, _all_of(len(required)), len(group))
            first = pick if required else self.rule(pick, first)
        return f"{brackets.opening} {self.rule(first, f'{other} {between} {then}') if other else first}"

    def counted(
        self, brackets: Brackets, required: Sequence[str], optional: Sequence[str], least: int, most: int | None
    ) -> str:
        """Each of at most `BITS` members comes at most once. Equal optional ones come in their order."""
        size, bits = len(required) + len(optional), len(required)
        room = f"bit_count_lt([{bits}:{size}], {most - bits})" if most is not None and most < size else ""
        choices = [(text, "") for text in required]
        for index, text in enumerate(optional):
            choices.append((text, _both(room, f"bit_set({bits + index - 1})" * (text in optional[:index]))))
        done = _both(_all_of(bits), f"bit_count_ge(_, {least})" * (least > 0))
        pick, _ = self._picking(
            brackets, choices, "", brackets.closing, done, size if most is None else min(size, most)
        )
        return f"{brackets.opening} {pick if least or required else self.rule(pick, brackets.closing)}"

    def _picking(
        self, brackets: Brackets, choices: Sequence[tuple[str, str]], between: str, end: str, done: str, most: int
    ) -> tuple[str, str]:
        """Rules for a first member and all that follows it, and for the same after a member of an earlier group."""
        pick, then, after = self.name(), self.name(), self.name()
        self.define(f"{after}::_", [f"{between} {then}::_"])
        self.define(
            f"{pick}::_",
            [
                f"{text} {after}::set_bit({bit}) %if {_both(f'bit_clear({bit})', condition)}"
                for bit, (text, condition) in enumerate(choices)
            ],
        )
        more = f"{brackets.separator} {pick}::_ %if bit_count_lt(_, {most})"
        self.define(f"{then}::_", [f"{end} %if {done}" if done else end, more])
        return f"{pick}::0", f"{then}::0"

    def _shared(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = prefix + self.name()[1:]
            self.lines.append(f"{name}: {body}")
        return self._names[prefix, body]


def _all_of(bits: int) -> str:
    return f"is_ones([0:{bits}])" if bits else ""


def _both(one: str, other: str) -> str:
    return f"and({one}, {other})" if one and other else one or other
