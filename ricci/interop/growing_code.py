"""Stored pickles of a compiled module name this module."""

from ricci.runtime.compiler.reloadable_code import ReloadableCode

GrowingCode = ReloadableCode
