"""Works out a kernel's parameter types from its binary, its C++ name, the compiler and its declared signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ricci import dtypes
from ricci._base.wording import counted
from ricci.errors import ArgumentError
from ricci.ptx import demangling
from ricci.ptx.effects import Analysis
from ricci.ptx.image import Entry
from ricci.runtime import cpp_types, params
from ricci.runtime.params import Param
from ricci.runtime.signature import parse


def resolve(entry: Entry, signature: str | None) -> tuple[Param, ...]:
    """The best-known type of each of the entry's parameters."""
    known = [params.recorded(parameter) for parameter in entry.parameters]
    from_cpp = _cpp_params(entry, is_declared=signature is not None)
    if from_cpp is not None and len(from_cpp) == len(known):
        known = [
            _refine(old, new) if new is not None and _agree(new, old) else old
            for old, new in zip(known, from_cpp, strict=True)
        ]
    if signature is None:
        return tuple(known)
    declared = parse(signature)
    if len(declared) != len(known):
        raise ArgumentError(
            f"{entry.name}: the signature has {counted(len(declared), 'parameter')}, but the kernel has "
            f"{len(known)}: {', '.join(map(str, known)) or 'none'}. Correct the signature."
        )
    for position, (new, old) in enumerate(zip(declared, known, strict=True), 1):
        if not _agree(new, old):
            sizes = f" ({new.size} bytes against {old.size})" if new.size != old.size else ""
            raise ArgumentError(
                f"{entry.name}, parameter {position}: the signature says {new}, but the kernel takes "
                f"{old}{sizes}. Correct the signature."
            )
    return tuple(map(_refine, known, declared))


def _cpp_params(entry: Entry, is_declared: bool) -> list[Param | None] | None:
    if isinstance(entry, cpp_types.TypedEntry):
        if not entry.failure:
            return list(map(cpp_types.to_param, entry.types))
        if not is_declared:
            raise ArgumentError(
                f"The types of {demangling.readable(entry.name)} are unknown. Declare them with "
                f"module.kernel(name, signature). {entry.failure}"
            )
    return cpp_types.from_symbol(entry.name)


def narrow_writes(known: Sequence[Param], analysis: Analysis, kernel: str, trusts_pointers: bool) -> list[Param]:
    """Marks the parameters that the code shows to be only read.

    With `trusts_pointers`, a pointer that is not `const` stays writable, because the user said so.
    """

    def is_open(param: Param) -> bool:
        takes_arrays = param.size >= 8 and param._kind not in ("integer", "float")
        return takes_arrays and param._may_write and not (trusts_pointers and param._kind == "pointer")

    written = analysis.of(kernel).written if any(map(is_open, known)) else None
    if written is None:
        return list(known)
    return [
        replace(param, _written=False, _may_write=False) if is_open(param) and position not in written else param
        for position, param in enumerate(known)
    ]


def _refine(old: Param, new: Param) -> Param:
    if new._kind == "pointer" and new.dtype is None and old._record_bytes:  # a pointer to a struct is declared `void*`
        new = replace(new, _record_bytes=old._record_bytes, _moves_in_bulk=old._moves_in_bulk)
    return replace(new, _alignment=max(new._alignment, old._alignment))


def _agree(new: Param, old: Param) -> bool:
    if new.size != old.size:
        return False
    if new._kind == "bytes" or old._kind in ("bytes", "sized"):
        return True
    if new._lane is not None and old._lane is not None:
        return _agree(new._lane, old._lane)
    if old._lane is not None:  # its bits may be passed as one integer
        return new._kind == "integer"
    if new._lane is not None:  # PTX carries small vectors in an integer
        return old._kind == "integer" and old.dtype is None
    if old._kind == "pointer" == new._kind:
        if new.dtype and old._record_bytes and not old._moves_in_bulk:
            declared = dtypes.BY_NAME[new.dtype]
            return not declared.is_complex or declared.size == old._record_bytes
        return not (new.dtype and old.dtype) or _may_stand_for(dtypes.BY_NAME[new.dtype], dtypes.BY_NAME[old.dtype])
    if "float" in (new._kind, old._kind):
        # Compilers record a 16-bit float as the integer that carries it.
        return new.dtype == old.dtype or (new.size == 2 and old.dtype is None)
    if new._kind == "pointer" and old.dtype == "uint64":  # an address that the source carries as a `uintptr_t`
        return True
    return {new._kind, old._kind} != {"pointer", "integer"}


def _may_stand_for(declared: dtypes.Element, actual: dtypes.Element) -> bool:
    """Whether a pointer to `actual` may be declared as one to `declared`."""
    if actual.is_integer:  # sources also carry bools and the narrow floats in integers
        return declared.size == actual.size and (declared.is_integer or declared.size <= 2)
    return declared == actual or (actual.is_complex and declared.short == f"f{4 * actual.size}")
