"""Launches, and the attributes and occupancy of kernels."""

from __future__ import annotations

import ctypes
import functools
import math
import re
from ctypes import c_char_p, c_int, c_size_t, c_uint
from typing import Any

from ricci.errors import CudaError
from ricci.ptx.image import Dims
from ricci.reference import hardware
from ricci.reference.checks.streams import Submission
from ricci.reference.decoder.layout import aligned
from ricci.reference.driver.library import LARGEST_CLUSTER
from ricci.reference.run.launch import launch
from ricci.reference.shape import Shape
from ricci.tools.cudart import events, outcome
from ricci.tools.cudart.entries import Address, Origin, Pointer, Size, caller, entry
from ricci.tools.cudart.modules import Function, function_at
from ricci.tools.cudart.sites import START_DIRECTORY, Site
from ricci.tools.cudart.status import Refusal, Status
from ricci.tools.cudart.streams import Stream
from ricci.tools.cudart.structs import Dim3, FuncAttributes, LaunchAttributeValue, LaunchConfig
from ricci.tools.cudart.tasks import Task, Work

# cudaFuncAttribute
_MAX_THREADS, _MAX_DYNAMIC_SHARED, _CARVEOUT, _CLUSTER_MUST_BE_SET, _CLUSTER_WIDTH = 0, 8, 9, 10, 11
_NON_PORTABLE_CLUSTER, _CLUSTER_POLICY = 14, 15
# cudaLaunchAttributeID. The others are hints about caches and scheduling.
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC_ORDER, _PROGRAMMATIC_EVENT, _COMPLETION_EVENT = 2, 4, 6, 7, 12
_PORTABLE_CLUSTER = 8
# The reference device words its remedies for Python's launches.
_REMEDIES = {
    r"configure\(shared=\)": "the launch's third parameter",
    r"configure\(cooperative=True\)": "cudaLaunchCooperativeKernel",
    r"(which has [\d,]+ bytes?\. )Only live Ricci arrays .*? host addresses\.": r"\1Check the index, and the size.",
    r"Write the array first, or make it with zeros": "Write that memory first, or clear it with cudaMemset",
    r"Only live Ricci arrays .*? host addresses\.": "A kernel reaches only memory that CUDA gave and has not freed.",
}


class Launch(Work):
    node_type, is_launch = 0, True

    def __init__(
        self,
        address: int,
        grid: Dims,
        block: Dims,
        shared: int,
        pointers: int,
        attributes: dict[int, LaunchAttributeValue],
        site: Site | None = None,
    ) -> None:
        self.address, self.function, self.attributes = address, function_at(address), attributes
        self.origin = Origin("the launch", site)
        self.shape = Shape(grid, block, shared, _cluster(self.function, attributes), _is_set(attributes, _COOPERATIVE))
        _check(self.function, self.shape)
        parameters = self.function.kernel.linked.parameters
        given = Pointer[c_size_t](c_size_t, pointers, "args").array(len(parameters))
        self.arguments = [ctypes.string_at(at, each.nbytes) for at, each in zip(given, parameters, strict=True)]

    @functools.cached_property
    def _copies(self) -> list[ctypes.Array[ctypes.c_char]]:
        return [ctypes.create_string_buffer(each) for each in self.arguments]

    @functools.cached_property
    def pointers(self) -> ctypes.Array[c_size_t]:
        """To copies of the arguments, for the program to read."""
        return (c_size_t * len(self._copies))(*map(ctypes.addressof, self._copies))

    def with_attributes(self, attributes: dict[int, LaunchAttributeValue]) -> Launch:
        grid, block, shared, *_ = self.shape
        return Launch(self.address, grid, block, shared, ctypes.addressof(self.pointers), attributes)

    def run(self, task: Task) -> None:
        outcome.flush()
        is_dependent = task.follows_launch and _is_set(self.attributes, _PROGRAMMATIC_ORDER)
        try:
            launch(self.function.kernel, self.shape, self.arguments, Submission(task.chain, is_dependent))
        except CudaError as error:
            message = str(error).replace(f"({START_DIRECTORY}", "(").replace(f" at {START_DIRECTORY}", " at ")
            for pattern, remedy in _REMEDIES.items():
                message = re.sub(pattern, remedy, message)
            raise CudaError(message, error.code) from None


def _is_set(attributes: dict[int, LaunchAttributeValue], attribute: int) -> bool:
    return attribute in attributes and attributes[attribute].number != 0


def _setting(function: Function, attribute: int) -> int:
    static = function.kernel.linked.static_shared_bytes
    defaults = {_MAX_DYNAMIC_SHARED: hardware.SHARED_PER_BLOCK - static, _CARVEOUT: -1, **function.kernel.attributes}
    return function.settings.get(attribute, defaults.get(attribute, 0))


def _cluster(function: Function, attributes: dict[int, LaunchAttributeValue]) -> Dims | None:
    x, y, z = (_setting(function, _CLUSTER_WIDTH + axis) for axis in range(3))
    required = (x, y or 1, z or 1) if x else None
    given = attributes[_CLUSTER].clusterDim.dims if _CLUSTER in attributes else None
    if given and required and given != required:
        raise Refusal(f"{function} requires the cluster {required}, but got {given}.", Status.INVALID_CLUSTER_SIZE)
    return given or required


def _largest_cluster(function: Function) -> int:
    return LARGEST_CLUSTER if _setting(function, _NON_PORTABLE_CLUSTER) else _PORTABLE_CLUSTER


def _check(function: Function, shape: Shape) -> None:
    for what, dims in (("grid", shape.grid), ("block", shape.block)):
        for axis, extent in zip("xyz", dims, strict=True):
            limit = hardware.ATTRIBUTES[f"max_{what}_dim_{axis}"]
            if not 1 <= extent <= limit:
                message = f"{function}: {what} {axis} is {extent:,}, but must be from 1 to {limit:,}."
                raise Refusal(message, Status.INVALID_CONFIGURATION)
    threads, limit = math.prod(shape.block), _setting(function, _MAX_THREADS)
    if threads > limit:
        is_bounded = threads <= hardware.ATTRIBUTES["max_threads_per_block"]
        raise Refusal(
            f"{function}: the block {shape.block} has {threads:,} threads, but the limit is {limit:,}"
            f"{', from __launch_bounds__' if is_bounded else ''}. Use a smaller block.",
            Status.INVALID_VALUE if is_bounded else Status.INVALID_CONFIGURATION,
        )
    required = function.kernel.linked.function.directives.get("reqntid")
    if required and (*required, 1, 1)[:3] != shape.block:
        raise Refusal(f"{function} requires the block {required}, but got {shape.block}.")
    if shape.shared > (allowed := _setting(function, _MAX_DYNAMIC_SHARED)):
        raise Refusal(
            f"{function} is given {shape.shared:,} bytes of dynamic shared memory, but may have {allowed:,}. "
            "Ask for more with cudaFuncSetAttribute and cudaFuncAttributeMaxDynamicSharedMemorySize."
        )
    _check_cluster(function, shape)
    resident = hardware.SM_COUNT * function.kernel.blocks_per_sm(threads, shape.shared)
    if shape.cooperative and math.prod(shape.grid) > resident:
        raise Refusal(
            f"{function}: a cooperative grid must be resident all at once. It has {math.prod(shape.grid):,} blocks, "
            f"but the device holds {resident:,}. Use a smaller grid.",
            Status.COOPERATIVE_LAUNCH_TOO_LARGE,
        )


def _check_cluster(function: Function, shape: Shape) -> None:
    problem = ""
    if shape.cluster is None:
        problem = "it must run in clusters. Give their size" if _setting(function, _CLUSTER_MUST_BE_SET) else ""
    elif not 1 <= math.prod(shape.cluster) <= _largest_cluster(function):
        problem = (
            f"the cluster {shape.cluster} must have 1 to {_PORTABLE_CLUSTER} blocks, or up to {LARGEST_CLUSTER} "
            "with cudaFuncAttributeNonPortableClusterSizeAllowed"
        )
    elif not function.kernel.grid_counts_clusters and any(map(int.__mod__, shape.grid, shape.cluster)):
        problem = f"the grid {shape.grid} is not a multiple of the cluster {shape.cluster}. Round each axis up"
    if problem:
        raise Refusal(f"{function}: {problem}.", Status.INVALID_CLUSTER_SIZE)


@entry("__cudaPushCallConfiguration", survives_faults=True)
def push_configuration(grid: Dim3, block: Dim3, shared: Size, stream: Address) -> None:
    caller().configurations.append((grid.dims, block.dims, shared, stream, Site()))


@entry("__cudaPopCallConfiguration", survives_faults=True)
def pop_configuration(
    grid: Pointer[Dim3], block: Pointer[Dim3], shared: Pointer[c_size_t], stream: Pointer[c_size_t]
) -> None:
    thread = caller()
    *values, thread.launch_site = thread.configurations.pop()
    pointers: list[Pointer[Any]] = [grid, block, shared, stream]
    for pointer, value in zip(pointers, values, strict=True):
        pointer.set(value)


@entry("__cudaLaunchKernel")
def launch_with_chevrons(
    function: Address, grid: Dim3, block: Dim3, arguments: Address, shared: Size, stream: Address
) -> None:
    """Such a launch has no result, so its error is lost unless the program asks for it."""
    thread = caller()
    try:
        Stream.of(stream).submit(Launch(function, grid.dims, block.dims, shared, arguments, {}, thread.launch_site))
    except Refusal as refusal:
        if str(refusal):
            thread.refused_launch = thread.refused_launch or str(thread.launch_site)
            outcome.say(f"{thread.launch_site}: the launch fails with {refusal.name}: {refusal}")
        raise Refusal("", refusal.code) from None


@entry("cudaLaunchKernel")
def launch_plainly(
    function: Address, grid: Dim3, block: Dim3, arguments: Address, shared: Size, stream: Stream
) -> None:
    stream.submit(Launch(function, grid.dims, block.dims, shared, arguments, {}))


@entry("cudaLaunchCooperativeKernel")
def launch_cooperatively(
    function: Address, grid: Dim3, block: Dim3, arguments: Address, shared: Size, stream: Stream
) -> None:
    attributes = {_COOPERATIVE: LaunchAttributeValue(number=1)}
    stream.submit(Launch(function, grid.dims, block.dims, shared, arguments, attributes))


def _attributes(config: LaunchConfig) -> dict[int, LaunchAttributeValue]:
    return {each.id: LaunchAttributeValue.from_buffer_copy(each.val) for each in config.attrs[: config.numAttrs]}


@entry("cudaLaunchKernelExC")
def launch_with_config(config: LaunchConfig, function: Address, arguments: Address) -> None:
    stream, attributes = Stream.of(config.stream), _attributes(config)
    grid, block = config.gridDim.dims, config.blockDim.dims
    stream.submit(Launch(function, grid, block, config.dynamicSmemBytes, arguments, attributes))
    for each in attributes.keys() & {_PROGRAMMATIC_EVENT, _COMPLETION_EVENT}:
        events.record(events.Event.of(attributes[each].event.event), stream)


@entry("cudaFuncGetAttributes")
def get_attributes(attributes: Pointer[FuncAttributes], address: Address) -> None:
    function = function_at(address)
    kernel, version = function.kernel, 10 * hardware.CAPABILITY[0] + hardware.CAPABILITY[1]
    order = (*range(_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER), _CLUSTER_POLICY, _NON_PORTABLE_CLUSTER)
    found = FuncAttributes(
        sharedSizeBytes=kernel.linked.static_shared_bytes,
        constSizeBytes=sum(each.nbytes for each in kernel.module.constants),
        localSizeBytes=kernel.linked.frame_bytes,
        maxThreadsPerBlock=_setting(function, _MAX_THREADS),
        ptxVersion=version,
        binaryVersion=version,
        settable=tuple(_setting(function, each) for each in order),
    )
    attributes.set(found)


@entry("cudaFuncSetAttribute cudaKernelSetAttributeForDevice")
def set_attribute(address: Address, attribute: int, value: int) -> None:
    function = function_at(address)
    if not _MAX_DYNAMIC_SHARED <= attribute <= _CLUSTER_POLICY:
        raise Refusal(f"the attribute {attribute} cannot be set.")
    static = function.kernel.linked.static_shared_bytes
    most = hardware.ATTRIBUTES["max_shared_memory_per_block_optin"]
    if attribute == _MAX_DYNAMIC_SHARED and not 0 <= value <= most - static:
        raise Refusal(
            f"{function} asks for {value:,} bytes of dynamic shared memory and has {static:,} of static, "
            f"but a block may have {most:,} in all."
        )
    function.settings[attribute] = value


@entry("cudaFuncSetCacheConfig cudaFuncSetSharedMemConfig")
def set_cache_hint(address: Address) -> None:
    function_at(address)


@entry("cudaFuncGetName")
def get_name(name: Pointer[c_char_p], address: Address) -> None:
    name.set(function_at(address).symbol)


@entry("cudaFuncGetParamInfo")
def parameter_info(address: Address, index: Size, offset: Pointer[c_size_t], nbytes: Pointer[c_size_t]) -> None:
    parameters, end = function_at(address).kernel.linked.function.parameters, 0
    if index >= len(parameters):
        raise Refusal("")  # which is how a program counts them
    for each in parameters[: index + 1]:
        end = aligned(end, each.alignment) + each.nbytes
    offset.set(end - parameters[index].nbytes)
    nbytes.set_if_given(parameters[index].nbytes)


def _resident_blocks(function: Function, threads: int, shared: int) -> int:
    """On each multiprocessor."""
    if threads < 1:
        raise Refusal(f"the block has {threads} threads.")
    fits = threads <= _setting(function, _MAX_THREADS) and shared <= _setting(function, _MAX_DYNAMIC_SHARED)
    return function.kernel.blocks_per_sm(threads, shared) if fits else 0


@entry("cudaOccupancyMaxActiveBlocksPerMultiprocessor cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def occupancy(blocks: Pointer[c_int], address: Address, threads: int, shared: Size) -> None:
    blocks.set(_resident_blocks(function_at(address), threads, shared))


@entry("cudaOccupancyAvailableDynamicSMemPerBlock")
def available_shared(nbytes: Pointer[c_size_t], address: Address, blocks: int, threads: int) -> None:
    function = function_at(address)
    if not 1 <= blocks <= _resident_blocks(function, threads, 0):
        raise Refusal(f"{blocks} blocks of {threads} threads do not fit on a multiprocessor.")
    share = hardware.SHARED_PER_SM // blocks - hardware.ATTRIBUTES["reserved_shared_memory_per_block"]
    nbytes.set(min(share - function.kernel.linked.static_shared_bytes, _setting(function, _MAX_DYNAMIC_SHARED)))


@entry("cudaOccupancyMaxPotentialClusterSize")
def largest_cluster(blocks: Pointer[c_int], address: Address) -> None:
    blocks.set(_largest_cluster(function_at(address)))


@entry("cudaOccupancyMaxActiveClusters")
def resident_clusters(clusters: Pointer[c_uint], address: Address, config: LaunchConfig) -> None:
    function = function_at(address)
    size = math.prod(_cluster(function, _attributes(config)) or ()) or 1
    each = _resident_blocks(function, math.prod(config.blockDim.dims), config.dynamicSmemBytes)
    clusters.set(hardware.SM_COUNT * each // size if size <= _largest_cluster(function) else 0)
