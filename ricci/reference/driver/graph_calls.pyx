"""The reference driver's entry points for graphs, which Ricci makes only of kernel nodes.

A graph and an executable graph are both lists of nodes, which run in the order they were added.
"""

from ricci._driver cimport (
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CUDA_KERNEL_NODE_PARAMS,
    CUDA_SUCCESS,
    CUgraph,
    CUgraphExec,
    CUgraphNode,
    CUlaunchAttributeID,
    CUlaunchAttributeValue,
    CUresult,
    CUstream,
)
from ricci.reference.driver.handles cimport object_of, drop_handle, failed, handle_of, read_arguments

from ricci.reference.checks.streams import Submission
from ricci.reference.run.launch import launch
from ricci.reference.shape import Shape


cdef class Node:
    cdef object kernel, shape
    cdef list arguments
    cdef Py_ssize_t position


cdef Node new_node(const CUDA_KERNEL_NODE_PARAMS* params, Node earlier):
    cdef Node node = Node()
    node.kernel = object_of(params.func)
    grid = params.gridDimX, params.gridDimY, params.gridDimZ
    block = params.blockDimX, params.blockDimY, params.blockDimZ
    options = (node.kernel.required_cluster, False) if earlier is None else earlier.shape[3:]
    node.shape = Shape(grid, block, params.sharedMemBytes, *options)
    node.arguments = read_arguments(node.kernel, params.kernelParams)
    return node


cdef CUresult create(CUgraph* graph, unsigned flags) noexcept with gil:
    graph[0] = <CUgraph>handle_of([])
    return CUDA_SUCCESS


cdef CUresult add_node(
    CUgraphNode* handle, CUgraph graph, const CUgraphNode* before, size_t count, const CUDA_KERNEL_NODE_PARAMS* params
) noexcept with gil:
    try:
        nodes, node = object_of(graph), new_node(params, None)
        node.position = len(nodes)
        nodes.append(node)
        handle[0] = <CUgraphNode><void*>node
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult set_attribute(
    CUgraphNode handle, CUlaunchAttributeID attribute, const CUlaunchAttributeValue* value
) noexcept with gil:
    cdef Node node = <Node><void*>handle
    try:
        if attribute == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            node.shape = node.shape._replace(cluster=(value.clusterDim.x, value.clusterDim.y, value.clusterDim.z))
        else:
            node.shape = node.shape._replace(cooperative=value.cooperative != 0)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult instantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) noexcept with gil:
    executable[0] = <CUgraphExec>handle_of(list(object_of(graph)))
    return CUDA_SUCCESS


cdef CUresult update_node(
    CUgraphExec executable, CUgraphNode handle, const CUDA_KERNEL_NODE_PARAMS* params
) noexcept with gil:
    try:
        object_of(executable)[(<Node><void*>handle).position] = new_node(params, <Node><void*>handle)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult launch_graph(CUgraphExec executable, CUstream stream) noexcept with gil:
    cdef Node node
    try:
        for node in object_of(executable):
            launch(node.kernel, node.shape, node.arguments, Submission(<size_t>stream, False, True))
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult destroy_executable(CUgraphExec executable) noexcept with gil:
    drop_handle(executable)
    return CUDA_SUCCESS


cdef CUresult destroy(CUgraph graph) noexcept with gil:
    drop_handle(graph)
    return CUDA_SUCCESS


cdef void fill_graph_calls(Api* api) noexcept:
    api.cuGraphCreate = create
    api.cuGraphAddKernelNode = add_node
    api.cuGraphKernelNodeSetAttribute = set_attribute
    api.cuGraphInstantiateWithFlags = instantiate
    api.cuGraphExecKernelNodeSetParams = update_node
    api.cuGraphLaunch = launch_graph
    api.cuGraphExecDestroy = destroy_executable
    api.cuGraphDestroy = destroy
