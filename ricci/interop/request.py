"""Stored pickles of a compiled module name this module."""

from ricci.runtime.compiler.request import Request as Request
