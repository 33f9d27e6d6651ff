"""A pass for Cython's compiler that puts each way into the compiled code under the core lock.

Only a build for a Python without the GIL uses it. There are some four hundred such ways, and one that was forgotten
would be a silent race, so they take the lock unless they say otherwise. docs/internals/threads.md has the rules.
"""

from __future__ import annotations

from typing import Any

from Cython.Compiler import Errors, ExprNodes, Nodes, Pipeline
from Cython.Compiler.ParseTreeTransforms import AnalyseDeclarationsTransform, NormalizeTree
from Cython.Compiler.StringEncoding import EncodedString
from Cython.Compiler.Visitor import CythonTransform, VisitorTransform

LOCK = EncodedString("the_core_lock")
# These are below the lock, and share nothing that CPython does not guard.
EXEMPT = "ricci._base."


class EndSection(Nodes.StatNode):
    child_attrs = ()

    def analyse_expressions(self, scope: Any) -> Nodes.Node:
        return self

    def generate_execution_code(self, code: Any) -> None:
        code.putln("PyCriticalSection_End(&ricci_section);")


class CoreSection(Nodes.TryFinallyStatNode):
    """A critical section on the core lock. Like the GIL, it is released whenever its thread blocks."""

    child_attrs = ("lock", *Nodes.TryFinallyStatNode.child_attrs)
    preserve_exception = False

    def __init__(self, body: Nodes.Node) -> None:
        at = body.pos
        lock = ExprNodes.SimpleCallNode(at, function=ExprNodes.NameNode(at, name=LOCK), args=[])
        super().__init__(at, lock=lock, body=body, finally_clause=EndSection(at), finally_except_clause=EndSection(at))

    def analyse_expressions(self, scope: Any) -> Nodes.Node:
        self.lock = self.lock.analyse_expressions(scope)
        return super().analyse_expressions(scope)

    def generate_execution_code(self, code: Any) -> None:
        code.begin_block()
        code.putln("PyCriticalSection ricci_section;")
        self.lock.generate_evaluation_code(code)
        code.putln(f"PyCriticalSection_BeginMutex(&ricci_section, {self.lock.result()});")
        super().generate_execution_code(code)
        code.end_block()


def is_marker(statement: Nodes.Node, name: str) -> bool:
    call = statement.expr if isinstance(statement, Nodes.ExprStatNode) else None
    return isinstance(call, ExprNodes.SimpleCallNode) and call.function.is_name and call.function.name == name


class ImportLock(VisitorTransform):
    def visit_ModuleNode(self, module: Nodes.Node) -> Nodes.Node:
        names = [(module.pos, EncodedString("core_lock"), LOCK)]
        line = Nodes.FromCImportStatNode(
            module.pos, module_name=EncodedString("ricci._base.threads"), relative_level=0, imported_names=names
        )
        module.body = Nodes.StatListNode(module.pos, stats=[line, module.body])
        return module


class TakeLock(CythonTransform):
    """It runs once declarations are analysed, so that it also sees the accessors of `readonly` and `public` fields."""

    def visit_DefNode(self, function: Nodes.Node) -> Nodes.Node:
        self.visitchildren(function)
        statements = getattr(function.body, "stats", [])
        if function.is_generator and function.name != "genexpr":
            Errors.error(function.pos, "A generator cannot hold the core lock. Write it in Python, or return a list.")
        elif statements and is_marker(statements[0], "skip_core_lock"):
            del statements[0]
        elif not (function.is_generator or function.is_generator_body or function.is_wrapper):
            function.body = CoreSection(function.body)
        return function

    def visit_CFuncDefNode(self, function: Nodes.Node) -> Nodes.Node:
        self.visitchildren(function)
        if function.overridable or function.type.with_gil:
            function.body = CoreSection(function.body)
        return function

    def visit_GILStatNode(self, block: Nodes.Node) -> Nodes.Node:
        self.visitchildren(block)
        if block.state == "gil":
            block.body = CoreSection(block.body)
        return block

    def visit_StatListNode(self, block: Nodes.Node) -> Nodes.Node:
        self.visitchildren(block)
        for index, statement in enumerate(block.stats):
            if is_marker(statement, "hold_core_lock"):
                block.stats[index:] = [CoreSection(Nodes.StatListNode(statement.pos, stats=block.stats[index + 1 :]))]
                break
        return block


def install() -> None:
    """Adds the pass to every later compilation in this process."""
    create = Pipeline.create_pyx_pipeline

    def create_with_lock(context: Any, *args: Any, **keywords: Any) -> list[Any]:
        stages = create(context, *args, **keywords)
        kinds = [type(each) for each in stages]
        stages.insert(kinds.index(AnalyseDeclarationsTransform) + 1, unless_exempt(TakeLock(context)))
        stages.insert(kinds.index(NormalizeTree), unless_exempt(ImportLock()))
        return stages

    Pipeline.create_pyx_pipeline = create_with_lock


def unless_exempt(transform: Any) -> Any:
    return lambda module: module if module.full_module_name.startswith(EXEMPT) else transform(module)
