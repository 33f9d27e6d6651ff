"""Gives the stand-in driver a GPU's asynchrony, and checks that work is ordered.

Work takes effect when it is queued, but counts as pending until something waits for it. Each stream has a vector clock,
so two uses of the same bytes, one a write, are an error unless one is known to come after the other. Freeing is a
write. Captures follow CUDA's rules, and handles are reused at once, as the real driver's are.
"""

import ctypes
import itertools
import mmap
import random
import re
import threading
import traceback
from ctypes import c_int, c_size_t, c_uint, c_uint64

INVALID_VALUE, NOT_READY, UNSUPPORTED, IMPLICIT, UNKNOWN = 1, 600, 900, 906, 999
PRIMARY, SECOND_GPU, GREEN = 1, 2, 9  # contexts
SLOT = 512  # bytes for each allocation


class Violation(Exception):
    """What would be a wrong result, a crash or a ruined capture on a GPU."""


def merge(clock, other):
    for key, count in other.items():
        if count > clock.get(key, 0):
            clock[key] = count


def word(address, kind=c_uint64):
    return kind.from_address(address)


class Stream:
    ids = itertools.count(100)

    def __init__(self, handle, context=PRIMARY, is_blocking=False):
        self.handle, self.context, self.is_blocking, self.id = handle, context, is_blocking, next(self.ids)
        self.clock, self.capture, self.captured_clock = {}, None, {}


class Memory:
    def __init__(self, name, is_pinned=False):
        self.name, self.is_pinned, self.is_freed, self.uses = name, is_pinned, False, []


class Graph:
    ids = itertools.count(1)

    def __init__(self, origin):
        self.id, self.origin, self.streams = next(self.ids), origin, [origin]
        self.work, self.uses, self.user_objects, self.launched = [], {}, [], {}


class Simulator:
    def __init__(self, library):
        self.library, self.errors, self.random = library, [], random.Random(0)
        self.arena = mmap.mmap(-1, 1 << 30)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.arena))
        self.memory, self.events, self.kernels, self.variables, self.user_objects, self.chains = {}, {}, {}, {}, {}, {}
        self.streams, self.defaults, self.captures, self.destroyed = {}, {}, [], []
        self.host = {}  # the work that is known to be over
        self.everything = {}
        self.serials = itertools.count(1)
        self.progress = 0.1  # the chance that a query finds pending work finished
        self.records = 0
        self.launches, self.ancestors = [], {}
        self.callbacks, self.originals = [], {}
        library.standin_replace.restype = ctypes.c_void_p
        for name in dir(self):
            if name.startswith("cu") and name[2].isupper():
                self._replace(name)

    def _replace(self, name):
        method = getattr(self, name)
        prototype = ctypes.CFUNCTYPE(c_int, *[c_size_t] * (method.__code__.co_argcount - 1))

        def call(*arguments):
            try:
                return method(*arguments) or 0
            except Exception:
                self.errors.append(f"{name}: {traceback.format_exc(limit=-2)}")
                return UNKNOWN

        self.callbacks.append(prototype(call))
        self.originals[name] = prototype(self.library.standin_replace(name.encode(), self.callbacks[-1]))

    @property
    def context(self):
        value = c_size_t()
        self.library.cuCtxGetCurrent(ctypes.byref(value))
        return value.value

    def stream(self, handle):
        if handle > 2:
            if handle not in self.streams:
                raise Violation(f"the stream {handle:#x} was used after it was destroyed")
            return self.streams[handle]
        key = self.context or PRIMARY, handle == 2 and threading.current_thread()
        if key not in self.defaults:
            self.defaults[key] = Stream(2 * (handle == 2), key[0], is_blocking=handle == 2)
        return self.defaults[key]

    def new_stream(self, is_blocking=False, context=PRIMARY):
        handle = next(each for each in itertools.count(0x100, 16) if each not in self.streams)
        self.streams[handle] = Stream(handle, context, is_blocking)
        return handle

    def is_blocked(self, stream):
        return stream.handle == 0 and any(each.is_blocking for graph in self.captures for each in graph.streams)

    def clock_of(self, stream):
        """Of the stream's real work, with what CUDA orders implicitly."""
        if self.is_blocked(stream):
            raise Violation("the default stream was used while a blocking one was being captured")
        merge(stream.clock, self.host)
        for other in (*self.streams.values(), *self.defaults.values()):
            if other.context == stream.context and (
                (stream.handle == 0 and other.is_blocking) or (stream.is_blocking and other.handle == 0)
            ):
                merge(stream.clock, other.clock)
        return stream.clock

    def require_relaxed(self):
        mode = c_int(2)
        self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        before = mode.value
        self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        if self.captures and before != 2:
            raise Violation("this call ruins a capture, unless the thread is in the relaxed mode")

    def require_uncaptured(self, stream):
        self.require_relaxed()
        if stream.capture:
            raise Violation("this call ruins the stream's capture")

    # Memory

    def allocate(self, name, is_pinned=False):
        address = self.base + SLOT * next(self.serials)
        self.memory[address] = Memory(name, is_pinned)
        return address

    def find(self, address):
        return self.memory.get(address - (address - self.base) % SLOT)

    def check(self, uses, clock, stamp, writes, what, memory):
        for (key, count), wrote, earlier in uses:
            if (writes or wrote) and count > clock.get(key, 0):
                raise Violation(f"{what} is not ordered after {earlier}, on {memory.name}")
        uses[:] = [*([] if writes else uses), (stamp, writes, what)]

    def touch(self, clock, stamp, what, reads, writes, graph=None):
        for address in {*reads, *writes}:
            memory = self.find(address)
            if memory.is_freed:
                raise Violation(f"{what} uses {memory.name} after it was freed")
            uses = graph.uses.setdefault(memory, []) if graph else memory.uses
            self.check(uses, clock, stamp, address in writes, what, memory)

    def queue(self, stream, what, reads=(), writes=(), effect=lambda: None, is_recordable=True):
        """Runs one piece of work, or records it if the stream is being captured."""
        graph = stream.capture if is_recordable else None
        clock = stream.captured_clock if graph else self.clock_of(stream)
        clock[stream.id] = next(self.serials)
        self.touch(clock, (stream.id, clock[stream.id]), what, reads, writes, graph)
        if graph:
            graph.work.append((what, reads, writes, effect))
        else:
            merge(self.everything, clock)
            effect()

    def free(self, address, clock, what):
        """Whoever frees memory may hand it to work that knows no more than `clock`."""
        try:
            self.touch(clock, (0, 0), what, (), (address,))
        except Violation as violation:  # a finalizer cannot raise
            self.errors.append(str(violation))
        self.find(address).is_freed = True

    def host_use(self, address, writes):
        self.touch(self.host, (0, 0), "the CPU's use", (address,), (address,) * writes)

    def wait_for(self, clock):
        merge(self.host, clock)
        for graph in [each for each in self.destroyed if self.is_over(each.launched)]:
            self.destroyed.remove(graph)
            for handle in graph.user_objects:
                self.cuUserObjectRelease(handle, 1)

    def is_over(self, clock):
        return all(count <= self.host.get(key, 0) for key, count in clock.items())

    def query(self, clock):
        if not self.is_over(clock) and self.random.random() >= self.progress:
            return NOT_READY
        merge(self.host, clock)
        return 0

    def wait_for_device(self):
        self.wait_for(self.everything)

    def forget_history(self):
        """Keeps the clocks short, once everything is over."""
        self.wait_for_device()
        for memory in self.memory.values():
            memory.uses.clear()
        self.memory = {address: memory for address, memory in self.memory.items() if not memory.is_freed}
        for holder in (*self.streams.values(), *self.defaults.values()):
            holder.clock.clear()
        for _, clock in self.events.values():
            clock.clear()
        self.host.clear()
        self.everything.clear()
        self.launches.clear()

    def cuMemAllocAsync(self, result, nbytes, handle):
        self.require_uncaptured(self.stream(handle))
        word(result).value = address = self.allocate("an Array")
        self.queue(self.stream(handle), "its allocation", writes=(address,))

    def cuMemFreeAsync(self, address, handle):
        self.require_uncaptured(self.stream(handle))
        self.free(address, self.clock_of(self.stream(handle)), "Ricci's free")

    def cuMemAlloc(self, result, nbytes):
        self.require_relaxed()
        word(result).value = self.allocate("plain memory")

    def cuMemHostAlloc(self, result, nbytes, flags):
        self.require_relaxed()
        word(result).value = self.allocate("a pinned Array", is_pinned=True)

    def cuMemFree(self, address):
        self.require_relaxed()
        self.wait_for_device()
        self.free(address, self.host, "Ricci's free")

    def cuMemFreeHost(self, address):
        return self.cuMemFree(address)

    def cuMemHostGetDevicePointer(self, result, host, flags):
        word(result).value = host
        return 0 if (memory := self.find(host)) and memory.is_pinned else INVALID_VALUE

    def cuPointerGetAttributes(self, count, attributes, values, address):
        memory = self.find(address)
        for at in range(c_uint(count).value):
            is_type = word(attributes + 4 * at, c_int).value == 2
            word(word(values + 8 * at).value, c_int).value = (2 - memory.is_pinned) * is_type if memory else 0

    def cuMemcpyAsync(self, target, source, nbytes, handle):
        reads, writes = ((each,) if self.find(each) else () for each in (source, target))
        self.queue(self.stream(handle), "a copy", reads, writes, lambda: ctypes.memmove(target, source, nbytes))

    def cuMemcpyHtoDAsync(self, target, source, nbytes, handle):
        self.require_uncaptured(self.stream(handle))
        self.cuMemcpyAsync(target, source, nbytes, handle)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, handle):
        self.cuMemcpyHtoDAsync(target, source, nbytes, handle)

    def fill(self, target, pattern, handle):
        effect = lambda: ctypes.memmove(target, pattern, len(pattern))  # noqa: E731
        self.queue(self.stream(handle), "a fill", (), (target,), effect)

    def cuMemsetD8Async(self, target, value, count, handle):
        self.fill(target, bytes(ctypes.c_uint8(value)) * count, handle)

    def cuMemsetD16Async(self, target, value, count, handle):
        self.fill(target, bytes(ctypes.c_uint16(value)) * count, handle)

    def cuMemsetD32Async(self, target, value, count, handle):
        self.fill(target, bytes(c_uint(value)) * count, handle)

    # Contexts, streams and events

    def cuCtxGetDevice(self, result):
        word(result, c_int).value = self.context == SECOND_GPU

    def cuCtxSynchronize(self):
        if self.captures:
            raise Violation("a wait for the context ruins every capture")
        self.wait_for_device()

    def cuStreamCreateWithPriority(self, result, flags, priority):
        word(result).value = self.new_stream(not flags & 1, self.context)

    def cuStreamDestroy(self, handle):
        if self.stream(handle).capture:
            raise Violation("a stream was destroyed during its capture")
        del self.streams[handle]

    def cuStreamGetId(self, handle, result):
        stream = self.stream(handle)
        if stream.capture or self.is_blocked(stream):
            raise Violation("asking for a stream's id ruins its capture")
        word(result).value = stream.id

    def cuStreamGetCtx(self, handle, result):
        word(result).value = self.stream(handle).context

    def cuStreamGetGreenCtx(self, handle, result):
        word(result).value = self.stream(handle).context == GREEN

    def cuStreamSynchronize(self, handle):
        self.require_uncaptured(self.stream(handle))
        self.wait_for(self.clock_of(self.stream(handle)))

    def cuStreamQuery(self, handle):
        self.require_uncaptured(self.stream(handle))
        return self.query(self.clock_of(self.stream(handle)))

    def cuEventCreate(self, result, flags):
        word(result).value = handle = next(self.serials)
        self.events[handle] = None, {}

    def cuEventDestroy(self, event):
        del self.events[event]

    def position(self, stream):
        """What an event holds."""
        return stream.capture, dict(stream.captured_clock if stream.capture else self.clock_of(stream))

    def cuEventRecord(self, event, handle):
        self.records += 1
        self.events[event] = self.position(self.stream(handle))

    def real_clock(self, event):
        self.require_relaxed()
        graph, clock = self.events[event]
        if graph:
            raise Violation("an event of a capture was used outside it")
        return clock

    def cuEventQuery(self, event):
        return self.query(self.real_clock(event))

    def cuEventSynchronize(self, event):
        self.wait_for(self.real_clock(event))

    def cuStreamWaitEvent(self, handle, event, flags):
        self.follow(self.stream(handle), self.events[event])

    def follow(self, stream, position):
        graph, clock = position
        if graph and not stream.capture and graph in self.captures and stream.handle:
            stream.capture, stream.captured_clock = graph, {}
            graph.streams.append(stream)
        if graph is not stream.capture:
            raise Violation("a wait crosses the border of a capture")
        merge(stream.captured_clock if graph else self.clock_of(stream), clock)

    # Captures

    def begin_capture(self, handle):
        stream = self.stream(handle)
        stream.capture, stream.captured_clock = Graph(stream), {}
        self.captures.append(stream.capture)
        return stream.capture

    def end_capture(self, graph):
        self.captures.remove(graph)
        joined = graph.origin.captured_clock
        for stream in graph.streams:
            stream.capture = None
        if any(each.captured_clock.get(each.id, 0) > joined.get(each.id, 0) for each in graph.streams):
            raise Violation("the capture ended with a loose branch")

    def replay(self, graph, handle):
        for work in graph.work:
            self.queue(self.stream(handle), f"{work[0]} in a replay", *work[1:])
        merge(graph.launched, self.stream(handle).clock)

    def destroy_graph(self, graph):
        self.destroyed.append(graph)
        self.wait_for({})

    def cuStreamIsCapturing(self, handle, result):
        word(result, c_int).value = self.stream(handle).capture is not None
        return IMPLICIT if self.is_blocked(self.stream(handle)) else 0

    def cuStreamGetCaptureInfo(self, handle, status, number, result, dependencies, count):
        graph = self.stream(handle).capture
        word(status, c_int).value, word(number).value, word(result).value = 1, graph.id, graph.id

    def cuUserObjectCreate(self, result, data, destroy, references, flags):
        word(result).value = handle = next(self.serials)
        self.user_objects[handle] = [1, ctypes.CFUNCTYPE(None, c_size_t)(destroy), data]

    def cuGraphRetainUserObject(self, number, handle, references, flags):
        self.user_objects[handle][0] += 1
        next(each for each in self.captures if each.id == number).user_objects.append(handle)

    def cuUserObjectRelease(self, handle, references):
        self.user_objects[handle][0] -= 1
        if not self.user_objects[handle][0]:
            _, destroy, data = self.user_objects.pop(handle)
            destroy(data)

    # Code. It knows the kernels of schedules.py by their names.

    def cuLibraryGetKernel(self, result, library, name):
        code = self.originals["cuLibraryGetKernel"](result, library, name)
        if not code:
            name, text = ctypes.string_at(name).decode(), ctypes.string_at(word(library).value).decode()
            if library not in self.variables:
                self.variables[library] = self.allocate("a module's variable"), self.allocate("a module's code")
            count = re.search(rf"\.entry {name}\s*\(([^)]*)", text)[1].count(".param")
            self.kernels[word(result).value] = name, count, *self.variables[library]
        return code

    def cuLibraryGetGlobal(self, address, nbytes, library, name):
        word(address).value, word(nbytes).value = self.variables[library][0], 4

    def cuLibraryUnload(self, library):
        self.require_relaxed()
        self.wait_for_device()
        for address in self.variables.pop(library, ()):
            self.free(address, self.host, "an unload")
        return self.originals["cuLibraryUnload"](library)

    def read_launch(self, function, parameters):
        name, count, variable, code = self.kernels[function]
        values = [word(word(parameters + 8 * at).value).value for at in range(count)]
        if name == "mix":
            reads, target, rule = values[:3], values[2], lambda a, b, out: 3 * a + b + 7 * out + 1
        elif name == "tally":
            reads, target, rule = [values[0], variable], variable, lambda a, total: 5 * total + a
        elif name == "peek":
            reads, target, rule = [variable], values[0], lambda total: total
        else:  # the language's sum: its arena, two arrays, and its result unless the first is donated
            reads, target, rule = values[1:3], values[3 if count == 4 else 1], lambda a, b: a + b

        def effect():
            word(target, c_int).value = rule(*(word(each, c_int).value for each in reads))

        return f"the kernel {name}", (*reads, code), (target,), effect

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, handle, parameters, extra):
        self.launches.append(("kernel", self.stream(handle)))
        self.queue(self.stream(handle), *self.read_launch(function, parameters))

    def cuGraphCreate(self, result, flags):
        word(result).value = handle = next(self.serials)
        self.chains[handle] = []

    def cuGraphAddKernelNode(self, result, chain, before, count, params):
        word(result).value = node = len(self.chains[chain])
        direct = [word(before + 8 * at).value for at in range(count)]
        self.ancestors[chain, node] = set(direct).union(*(self.ancestors[chain, each] for each in direct))
        self.chains[chain].append(None)
        self.cuGraphExecKernelNodeSetParams(chain, node, params)

    def cuGraphExecKernelNodeSetParams(self, chain, node, params):
        self.chains[chain][node] = self.read_launch(word(params).value, word(params + 40).value)

    def cuGraphInstantiateWithFlags(self, result, chain, flags):
        word(result).value = chain

    def cuGraphLaunch(self, chain, handle):
        if self.stream(handle).capture:
            raise Violation("a graph was launched into a capture")
        self.launches.append(("graph", self.stream(handle)))
        for node, work in enumerate(self.chains[chain]):
            for earlier, other in enumerate(self.chains[chain][:node]):
                conflicts = {*work[2]} & {*other[1], *other[2]} or {*other[2]} & {*work[1]}
                if conflicts and earlier not in self.ancestors[chain, node]:
                    raise Violation(f"{work[0]} is not ordered after {other[0]}, in one graph")
            self.queue(self.stream(handle), *work)

    def cuGraphExecDestroy(self, chain):
        pass

    def cuGraphDestroy(self, chain):
        del self.chains[chain]
