"""Finds the language's primitives, so that a new one is tested without being listed."""

import importlib
import pkgutil

from ricci.lang.ir import primitives as package
from ricci.lang.ir.primitives.base import Primitive
from ricci.lang.ir.primitives.elementwise import Elementwise

for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")


def primitives(base=Primitive):
    found = [each for subclass in base.__subclasses__() for each in primitives(subclass)]
    return [base, *found] if "name" in vars(base) and base.__module__.startswith("ricci.") else found


def has_gradient(primitive):
    if issubclass(primitive, Elementwise) and primitive.gradient is Elementwise.gradient:
        return primitive.chain_rule is not Elementwise.chain_rule
    return (primitive.gradient, primitive.gradients) != (Primitive.gradient, Primitive.gradients)
