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
from ricci.runtime.typed_entries import TypedEntry


def resolve(entry: Entry, signature: str | None) -> tuple[Param, ...]:
    """The best-known type of each of the entry's parameters."""
    known = [params.recorded(parameter) for parameter in entry.parameters]
    from_cpp = _cpp_params(entry, is_declared=signature is not None)
    if from_cpp is not None and len(from_cpp) == len(known):
        known = [
            _refine(old, new) if new is not None and _agree(new, old) else old
            for old, new in zip(known, from_cpp, strict=True)
        ]
    if isinstance(entry, TypedEntry):
        known = [_as_declared(entry, position, param) for position, param in enumerate(known)]
    if signature is None:
        return tuple(known)
    name, declared = demangling.readable(entry.name), parse(signature)
    if len(declared) != len(known):
        raise ArgumentError(
            f"{name}: the signature has {counted(len(declared), 'parameter')}, but the kernel has "
            f"{len(known)}: {', '.join(map(str, known)) or 'none'}. Correct the signature."
        )
    for position, (new, old) in enumerate(zip(declared, known, strict=True), 1):
        if not _agree(new, old):
            sizes = f" ({new.size} bytes against {old.size})" if new.size != old.size else ""
            raise ArgumentError(
                f"{name}, parameter {position}: the signature says {new}, but the kernel takes "
                f"{old}{sizes}. Correct the signature."
            )
    return tuple(map(_refine, known, declared))


def _as_declared(entry: TypedEntry, position: int, param: Param) -> Param:
    name = entry.names[position] if entry.names else None
    name = name if entry.names.count(name) == 1 else None  # those of a parameter pack share one
    return cpp_types.declared(param, name, entry.defaults[position] if entry.defaults else None)


def _cpp_params(entry: Entry, is_declared: bool) -> list[Param | None] | None:
    if isinstance(entry, TypedEntry):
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
    return [_only_read(param) if is_open(param) and at not in written else param for at, param in enumerate(known)]


def _only_read(param: Param) -> Param:
    members = param._members and tuple(each._replace(param=_only_read(each.param)) for each in param._members)
    return replace(param, _written=False, _may_write=False, _members=members)


def _refine(old: Param, new: Param) -> Param:
    if new._kind == "pointer" and new.dtype is None and old._record_bytes:  # a pointer to a struct is declared `void*`
        new = replace(new, _record_bytes=old._record_bytes, _moves_in_bulk=old._moves_in_bulk)
    if new._kind == "bytes" and old._members is not None:
        new = replace(new, _members=(old if new._may_write else _only_read(old))._members)
    alignment = max(new._alignment, old._alignment)
    return replace(new, name=new.name or old.name, _alignment=alignment, _default=old._default)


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
