"""Graphs: work with dependencies, which can be issued many times."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable

from ricci.tools.cudart.entries import Handle
from ricci.tools.cudart.status import Refusal
from ricci.tools.cudart.tasks import Task, Work


class Node(Handle):
    noun = "graph node"

    def __init__(self, graph: Graph, work: Work, after: Iterable[Node]) -> None:
        self.graph, self.work, self.after = graph, work, list(dict.fromkeys(after))
        if any(each.graph is not graph for each in self.after):
            raise Refusal("a dependency is a node of another graph.")
        super().__init__()
        self.original: Node | None = None  # in the graph that this one's is a clone of
        self.is_enabled = True
        graph.nodes.append(self)


class Graph(Handle):
    noun = "graph"

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def destroy(self) -> None:
        super().destroy()
        for node in self.nodes:
            node.destroy()

    def clone(self) -> Graph:
        """Work never changes, so the clone shares it. A child graph does, and is cloned too."""
        clone = Graph()
        twins = {
            node: Node(clone, Child(node.work.graph) if isinstance(node.work, Child) else node.work, ())
            for node in self.nodes
        }
        for node, twin in twins.items():
            twin.original, twin.after = node, [twins[each] for each in node.after]
        return clone

    def in_order(self) -> list[Node]:
        try:
            return list(graphlib.TopologicalSorter({node: node.after for node in self.nodes}).static_order())
        except graphlib.CycleError:
            raise Refusal("the graph's dependencies form a cycle.") from None

    def issue(self, after: list[Task]) -> Task:
        """Returns a task that comes after all of the nodes."""
        issued: dict[Node, Task] = {}
        for node in self.in_order():
            work = node.work if node.is_enabled else Work()
            issued[node] = work.issue([issued[each] for each in node.after] or after)
        return Work().issue([*after, *issued.values()])


class Child(Work):
    node_type = 4

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.clone()

    def issue(self, after: list[Task]) -> Task:
        return self.graph.issue(after)
