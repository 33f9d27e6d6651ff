"""Writes PTX, with typed registers and checked operands."""

from ricci.ptx.builder.kernel import Builder, module_of
from ricci.ptx.builder.values import SINK, Address, Label, Operand, Register, Symbol

__all__ = ["SINK", "Address", "Builder", "Label", "Operand", "Register", "Symbol", "module_of"]
