"""Stored pickles of a compiled module name this module."""

from ricci.runtime.compiler.compiled import CompiledModule as CompiledModule
