"""Which names a function's code reads."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

TYPE_TEST = "type(...)"  # among the names of code that acts on an exact type
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


class Names(NamedTuple):
    """Those of variables and attributes, and the strings, which `getattr` may take."""

    loaded: frozenset[str]
    read: frozenset[str]  # the same, but for those that are only added to, like a count of calls or a log
    imported: frozenset[str]


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    only_added = {at for at in range(len(instructions) - 1) if _only_adds(*instructions[at + 1 : at + 3])}
    loaded: set[str] = set()
    read: set[str] = set()
    for at, each in enumerate(instructions):
        if each.opname in _LOADS:
            names, is_read = [each.argval], at not in only_added
            if (each.opname, each.argval) == ("LOAD_GLOBAL", "type") and _tests_result(instructions[at : at + 10]):
                names.append(TYPE_TEST)
        elif each.opname == "LOAD_CONST":
            group = each.argval if type(each.argval) in (tuple, frozenset) else [each.argval]
            names, is_read = [text for text in group if type(text) is str], at - 1 not in only_added
        else:
            continue
        loaded.update(names)
        read.update(names if is_read else ())
    own = loaded, read, {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    inner = [names_in(each) for each in code.co_consts if type(each) is CodeType]
    return Names(*(frozenset().union(*parts) for parts in zip(own, *inner, strict=True)))


def _tests_result(instructions: list[dis.Instruction]) -> bool:
    """Whether the first call's result is used for more than an attribute or a text, as in an error's message."""
    uses = (after.opname for each, after in itertools.pairwise(instructions) if each.opname.startswith("CALL"))
    return not next(uses, "").startswith(("LOAD_ATTR", "LOAD_METHOD", "FORMAT", "CONVERT"))


def _only_adds(first: dis.Instruction, second: dis.Instruction | None = None) -> bool:
    """Whether these, after a load of `x`, are `x.append`, `x.add`, `x += 1`, `x[key] += ...` or `x[key] = ...`."""
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return first.argval in ("append", "add")
    if second is None or not first.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST")):
        return False
    is_in_place = second.opname.startswith("INPLACE_") or (second.opname == "BINARY_OP" and "=" in second.argrepr)
    is_item = second.opname in ("STORE_SUBSCR", "DUP_TOP_TWO") or (second.opname, second.arg) == ("COPY", 2)
    # Of two locals that are loaded at once, the first is the container.
    return (is_in_place or is_item) and first.opname.count("LOAD") == 1
