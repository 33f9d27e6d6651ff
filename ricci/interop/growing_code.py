"""Stored pickles of a compiled module name this module."""

from ricci.runtime.compiler.growing_code import GrowingCode as GrowingCode
