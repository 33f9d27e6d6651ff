"""C++ types as Windows and macOS read them."""

import re

import pytest
from support.standin import ROOT

from ricci import dtypes
from ricci.ptx import demangling
from ricci.runtime import cpp_types


def test_llvms_demangler_spells_types_as_gccs_does():
    pytest.importorskip("pycxxfilt")
    symbols = {name for path in ROOT.glob("tests/data/*/*.ptx") for name in re.findall(rb"\b_Z\w+", path.read_bytes())}
    symbols.add(b"_Z1kP1AI1BIiEE")  # k(A<B<int> >*)
    expected = {symbol: text for symbol in symbols if (text := demangling._demangler()(symbol))}
    assert any("> >" in text for text in expected.values())
    assert {symbol: demangling.llvm_demangled(symbol) for symbol in expected} == expected
    assert demangling.llvm_demangled(b"_Zinvalid") is None


@pytest.mark.parametrize(
    ("spelling", "narrow"),
    [
        ("long", "int"),
        ("unsigned long const*", "unsigned int const*"),
        ("long2*", "int2*"),
        ("ulong4", "uint4"),
        *(
            (each, each)
            for each in ("long long", "unsigned long long*", "longlong2", "long double", "belong", "longer")
        ),
    ],
)
def test_long_has_32_bits_in_what_windows_compiles(monkeypatch, spelling, narrow):
    monkeypatch.setattr(cpp_types, "HAS_NARROW_LONG", True)
    assert cpp_types.as_compiled(spelling) == narrow
    assert cpp_types.spelling_of(dtypes.BY_NAME["int64"]) == "long long"
