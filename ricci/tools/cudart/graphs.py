"""The calls that build, inspect, update and launch graphs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint, c_uint64
from typing import Any

from ricci.tools.cudart import allocations, copies, memory
from ricci.tools.cudart.boxes import Copy, Fill
from ricci.tools.cudart.entries import Address, Handle, Pointer, Size, Unsigned, derived_entry, entry
from ricci.tools.cudart.events import Event, Record, Wait
from ricci.tools.cudart.launches import Launch
from ricci.tools.cudart.nodes import Child, Graph, Node
from ricci.tools.cudart.status import Lacking, Refusal, Status
from ricci.tools.cudart.streams import HostCall, Stream, listed_nodes
from ricci.tools.cudart.structs import (
    Dim3,
    GraphExecUpdateResultInfo,
    GraphInstantiateParams,
    GraphNodeParams,
    HostNodeParams,
    KernelNodeParams,
    LaunchAttributeValue,
    MemAllocNodeParams,
    Memcpy3DParms,
    MemsetParams,
)
from ricci.tools.cudart.tasks import Task, Work

_TOPOLOGY_CHANGED, _TYPE_CHANGED = 2, 3  # cudaGraphExecUpdateResult


class Executable(Handle, Work):
    noun = "executable graph"

    def __init__(self, graph: Graph, flags: int) -> None:
        graph.in_order()
        super().__init__()
        self.graph, self.flags = graph.clone(), flags
        self.twins = {node.original: node for node in self.graph.nodes}
        self.last: list[Task] = []

    def issue(self, after: list[Task]) -> Task:
        """Launches of one executable never overlap, whatever their streams."""
        self.last = [self.graph.issue(after + self.last)]
        return self.last[0]

    def twin(self, node: Node) -> Node:
        if node not in self.twins:
            raise Refusal("the node is not of the graph that was instantiated.")
        return self.twins[node]


@entry("cudaGraphCreate")
def create(graph: Pointer[c_size_t]) -> None:
    graph.set(Graph().handle)


@entry("cudaGraphClone")
def clone(cloned: Pointer[c_size_t], graph: Graph) -> None:
    cloned.set(graph.clone().handle)


@entry("cudaGraphNodeFindInClone")
def find_in_clone(found: Pointer[c_size_t], node: Node, cloned: Graph) -> None:
    if (twin := next((each for each in cloned.nodes if each.original is node), None)) is None:
        raise Refusal("the graph has no clone of this node.")
    found.set(twin.handle)


@entry("cudaGraphDestroy")
def destroy(graph: Graph) -> None:
    graph.destroy()


@entry("cudaGraphInstantiate cudaGraphInstantiateWithFlags")
def instantiate(executable: Pointer[c_size_t], graph: Graph, flags: Size) -> None:
    executable.set(Executable(graph, flags).handle)


@entry("cudaGraphInstantiateWithParams")
def instantiate_with(executable: Pointer[c_size_t], graph: Graph, parameters: GraphInstantiateParams) -> None:
    instantiate(executable, graph, parameters.flags)
    parameters.errNode_out = parameters.result_out = 0


@entry("cudaGraphExecGetFlags")
def get_flags(executable: Executable, flags: Pointer[c_uint64]) -> None:
    flags.set(executable.flags)


@entry("cudaGraphExecDestroy")
def destroy_executable(executable: Executable) -> None:
    executable.destroy()
    executable.graph.destroy()


@entry("cudaGraphUpload")
def upload(executable: Executable, stream: Stream) -> None:
    pass


@entry("cudaGraphLaunch")
def launch(executable: Executable, stream: Stream) -> None:
    stream.submit(Child(executable.graph) if stream.capture else executable)


@entry("cudaGraphExecUpdate")
def update(executable: Executable, graph: Graph, result: Pointer[GraphExecUpdateResultInfo]) -> None:
    def edges(nodes: list[Node]) -> list[list[int]]:
        numbers = {node: number for number, node in enumerate(nodes)}
        return [[numbers[each] for each in node.after] for node in nodes]

    old = executable.graph.nodes
    changed = next((b for a, b in zip(old, graph.nodes, strict=False) if a.work.node_type != b.work.node_type), None)
    reason = _TOPOLOGY_CHANGED if edges(old) != edges(graph.nodes) else _TYPE_CHANGED if changed else 0
    result.set_if_given(GraphExecUpdateResultInfo(reason, changed.handle if changed and reason == _TYPE_CHANGED else 0))
    if reason:
        raise Refusal("", Status.GRAPH_EXEC_UPDATE_FAILURE)  # Programs try an update first, and expect this.
    for node, new in zip(old, graph.nodes, strict=True):
        node.work = Child(new.work.graph) if isinstance(new.work, Child) else new.work


# Nodes


def _placed(node: Pointer[c_size_t], graph: Graph, after: Pointer[c_size_t], count: Size) -> None:
    """The first parameters of a call that adds a node."""


def _in_graph(node: Node) -> None:
    """The first parameter of a call that changes a node."""


def _in_executable(executable: Executable, node: Node) -> None:
    """The first parameters of a call that changes a node of an executable."""


def _replace(node: Node, work: Work) -> None:
    if work.node_type != node.work.node_type:
        raise Refusal("the node is of another type.")
    if isinstance(work, Launch) and isinstance(node.work, Launch):
        work = work.with_attributes(node.work.attributes)
    node.work = work


def _register(kind: str, describe: Callable[..., Work], form: str = "", setter: str = "SetParams") -> None:
    """Registers the calls that add and change one kind of node. `describe` has their last parameters."""

    def add(node: Pointer[c_size_t], graph: Graph, after: Pointer[c_size_t], count: int, *given: Any) -> None:
        node.set(Node(graph, describe(*given), listed_nodes(after, count)).handle)

    def change(node: Node, *given: Any) -> None:
        _replace(node, describe(*given))

    def change_twin(executable: Executable, node: Node, *given: Any) -> None:
        change(executable.twin(node), *given)

    derived_entry(f"cudaGraphAdd{kind}Node{form}", add, _placed, describe)
    if setter:
        derived_entry(f"cudaGraph{kind}Node{setter}{form}", change, _in_graph, describe)
        derived_entry(f"cudaGraphExec{kind}Node{setter}{form}", change_twin, _in_executable, describe)


def _kernel(parameters: KernelNodeParams) -> Work:
    if parameters.extra:
        raise Lacking("a kernel's arguments in one buffer (`extra`)")
    grid, block = parameters.gridDim.dims, parameters.blockDim.dims
    return Launch(parameters.func, grid, block, parameters.sharedMemBytes, parameters.kernelParams, {})


def _host_call(parameters: HostNodeParams) -> Work:
    return HostCall(parameters.fn, parameters.userData)


def _child(child: Graph) -> Work:
    return Child(child)


def _record(event: Event) -> Work:
    return Record(event)


def _wait(event: Event) -> Work:
    return Wait(event)


def _allocate(parameters: MemAllocNodeParams) -> Work:
    if not parameters.bytesize:
        raise Refusal("the size is 0.")
    work = memory.allocate_in_graph(parameters.bytesize)
    parameters.dptr = work.allocation.start
    return work


_register("Kernel", _kernel)
_register("Memcpy", copies.copy_box)
_register("Memcpy", copies.copy_bytes, "1D")
_register("Memcpy", copies.copy_to_symbol, "ToSymbol")
_register("Memcpy", copies.copy_from_symbol, "FromSymbol")
_register("Memset", copies.fill_elements)
_register("Host", _host_call)
_register("ChildGraph", _child)
_register("EventRecord", _record, setter="SetEvent")
_register("EventWait", _wait, setter="SetEvent")
_register("Empty", lambda: Work(), setter="")
_register("MemAlloc", _allocate, setter="")
_register("MemFree", memory.free_in_graph, setter="")


def _any_work(parameters: GraphNodeParams) -> Work:
    union = ctypes.addressof(parameters.union)
    word = c_size_t.from_address(union).value
    makers: dict[int, Callable[[], Work]] = {
        Launch.node_type: lambda: _kernel(KernelNodeParams.from_address(union)),
        Copy.node_type: lambda: copies.copy_box(Memcpy3DParms.from_address(union + 16)),
        Fill.node_type: lambda: copies.fill_elements(MemsetParams.from_address(union)),
        HostCall.node_type: lambda: _host_call(HostNodeParams.from_address(union)),
        Child.node_type: lambda: Child(Graph.of(word)),
        Work.node_type: Work,
        Wait.node_type: lambda: Wait(Event.of(word)),
        Record.node_type: lambda: Record(Event.of(word)),
        memory.Allocate.node_type: lambda: _allocate(MemAllocNodeParams.from_address(union)),
        memory.Free.node_type: lambda: memory.free_in_graph(word),
    }
    if parameters.type not in makers:
        raise Lacking("conditional nodes and external semaphores")
    return makers[parameters.type]()


@entry("cudaGraphAddNode")
def add_node(
    node: Pointer[c_size_t],
    graph: Graph,
    after: Pointer[c_size_t],
    _: Address,
    count: Size,
    parameters: GraphNodeParams,
) -> None:
    node.set(Node(graph, _any_work(parameters), listed_nodes(after, count)).handle)


@entry("cudaGraphNodeSetParams")
def change_node(node: Node, parameters: GraphNodeParams) -> None:
    _replace(node, _any_work(parameters))


@entry("cudaGraphExecNodeSetParams")
def change_executable_node(executable: Executable, node: Node, parameters: GraphNodeParams) -> None:
    change_node(executable.twin(node), parameters)


def _launch_of(node: Node) -> Launch:
    if not isinstance(node.work, Launch):
        raise Refusal("the node is not a kernel's.")
    return node.work


@entry("cudaGraphKernelNodeGetParams")
def kernel_parameters(node: Node, parameters: Pointer[KernelNodeParams]) -> None:
    work = _launch_of(node)
    grid, block = Dim3(*work.shape.grid), Dim3(*work.shape.block)
    parameters.set(KernelNodeParams(work.address, grid, block, work.shape.shared, ctypes.addressof(work.pointers)))


@entry("cudaGraphKernelNodeSetAttribute")
def set_kernel_attribute(node: Node, attribute: int, value: LaunchAttributeValue) -> None:
    work = _launch_of(node)
    node.work = work.with_attributes({**work.attributes, attribute: LaunchAttributeValue.from_buffer_copy(value)})


@entry("cudaGraphKernelNodeGetAttribute")
def get_kernel_attribute(node: Node, attribute: int, value: Pointer[LaunchAttributeValue]) -> None:
    value.set(_launch_of(node).attributes.get(attribute, LaunchAttributeValue()))


@entry("cudaGraphChildGraphNodeGetGraph")
def get_child(node: Node, graph: Pointer[c_size_t]) -> None:
    if not isinstance(node.work, Child):
        raise Refusal("the node is not a child graph's.")
    graph.set(node.work.graph.handle)


@entry("cudaGraphNodeGetType")
def get_type(node: Node, kind: Pointer[c_int]) -> None:
    kind.set(node.work.node_type)


@entry("cudaGraphNodeSetEnabled")
def set_enabled(executable: Executable, node: Node, is_enabled: Unsigned) -> None:
    executable.twin(node).is_enabled = bool(is_enabled)


@entry("cudaGraphNodeGetEnabled")
def get_enabled(executable: Executable, node: Node, is_enabled: Pointer[c_uint]) -> None:
    is_enabled.set(executable.twin(node).is_enabled)


@entry("cudaGraphDestroyNode")
def destroy_node(node: Node) -> None:
    node.destroy()
    node.graph.nodes.remove(node)
    for each in node.graph.nodes:
        each.after = [other for other in each.after if other is not node]


@entry("cudaGraphAddDependencies")
def add_edges(graph: Graph, before: Pointer[c_size_t], after: Pointer[c_size_t], _: Address, count: Size) -> None:
    for first, second in zip(listed_nodes(before, count), listed_nodes(after, count), strict=True):
        if first in second.after or not first.graph is second.graph is graph:
            raise Refusal("a dependency exists already, or one of its nodes is of another graph.")
        second.after.append(first)


@entry("cudaGraphRemoveDependencies")
def remove_edges(graph: Graph, before: Pointer[c_size_t], after: Pointer[c_size_t], _: Address, count: Size) -> None:
    for first, second in zip(listed_nodes(before, count), listed_nodes(after, count), strict=True):
        if first not in second.after:
            raise Refusal("there is no such dependency.")
        second.after.remove(first)


def _give(count: Pointer[c_size_t], *columns: tuple[Pointer[c_size_t], list[Node]], edges: int = 0) -> None:
    """Fills arrays of `count` nodes, or says how many there are if there is no array."""
    room = count.get() if columns[0][0] else None
    for array, nodes in columns:
        if array:
            handles = [each.handle for each in nodes]
            array.array(count.get())[:] = (handles + [0] * count.get())[: count.get()]
    if edges and room:
        ctypes.memset(edges, 0, 8 * room)  # ordinary edges
    count.set(len(columns[0][1][:room]))


@entry("cudaGraphGetNodes")
def get_nodes(graph: Graph, nodes: Pointer[c_size_t], count: Pointer[c_size_t]) -> None:
    _give(count, (nodes, graph.nodes))


@entry("cudaGraphGetRootNodes")
def get_roots(graph: Graph, nodes: Pointer[c_size_t], count: Pointer[c_size_t]) -> None:
    _give(count, (nodes, [each for each in graph.nodes if not each.after]))


@entry("cudaGraphNodeGetDependencies")
def get_earlier(node: Node, nodes: Pointer[c_size_t], edges: Address, count: Pointer[c_size_t]) -> None:
    _give(count, (nodes, node.after), edges=edges)


@entry("cudaGraphNodeGetDependentNodes")
def get_later(node: Node, nodes: Pointer[c_size_t], edges: Address, count: Pointer[c_size_t]) -> None:
    _give(count, (nodes, [each for each in node.graph.nodes if node in each.after]), edges=edges)


@entry("cudaGraphGetEdges")
def get_edges(
    graph: Graph, before: Pointer[c_size_t], after: Pointer[c_size_t], edges: Address, count: Pointer[c_size_t]
) -> None:
    pairs = [(first, second) for second in graph.nodes for first in second.after]
    _give(count, (before, [each[0] for each in pairs]), (after, [each[1] for each in pairs]), edges=edges)


@entry("cudaDeviceGraphMemTrim")
def trim(ordinal: int) -> None:
    pass


@entry("cudaDeviceGetGraphMemAttribute")
def graph_memory(ordinal: int, attribute: int, nbytes: Pointer[c_uint64]) -> None:
    if attribute % 2:
        raise Lacking("the high marks of graph memory")
    nbytes.set(sum(each.nbytes for each in allocations.live() if each.is_in_graph and each.is_mapped))
