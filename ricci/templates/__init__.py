"""Ready kernels, written as PTX in pure Python."""

from ricci.templates.template import Template
from ricci.templates.vector import vector_add

__all__ = ["Template", "vector_add"]
