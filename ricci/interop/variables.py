"""Stored pickles of a compiled module name this module."""

from ricci.runtime.compiler.variables import Variable as Variable
