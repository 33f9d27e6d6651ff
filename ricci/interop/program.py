"""Stored pickles of a compiled module name this module."""

from ricci.runtime.compiler.program import Build as Build
from ricci.runtime.compiler.program import Program as Program
