"""Seeded random programs that mix PyTorch, CuPy, JAX and Ricci over many streams, checked against a serial run.

A program does what a careful user must, and no more: it makes a framework wait for a stream that it chose itself.
"""

import contextlib
import ctypes
import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ricci
import ricci.lang

_PAUSE = """.reg .u64 %a, %end, %now; .reg .s32 %x, %y, %z; .reg .pred %early;
    ld.param.u64 %end, [ns]; mov.u64 %now, %globaltimer; add.u64 %end, %end, %now;
    PAUSE: mov.u64 %now, %globaltimer; setp.lt.u64 %early, %now, %end; @%early bra PAUSE;"""
WITHOUT_VARIABLES = f""".version 8.0
.target sm_70
.address_size 64
.visible .entry mix(.param .u64 a, .param .u64 b, .param .u64 out, .param .u64 ns) {{ {_PAUSE}
    ld.param.u64 %a, [a]; ld.volatile.global.s32 %x, [%a]; ld.param.u64 %a, [b]; ld.volatile.global.s32 %y, [%a];
    ld.param.u64 %a, [out]; ld.volatile.global.s32 %z, [%a];
    mad.lo.s32 %x, %x, 3, %y; mad.lo.s32 %x, %z, 7, %x; add.s32 %x, %x, 1; st.volatile.global.s32 [%a], %x; ret; }}
"""
PTX = f"""{WITHOUT_VARIABLES}.visible .global .s32 total;
.visible .entry tally(.param .u64 a, .param .u64 ns) {{ {_PAUSE}
    ld.param.u64 %a, [a]; ld.volatile.global.s32 %x, [%a]; ld.volatile.global.s32 %y, [total];
    mad.lo.s32 %x, %y, 5, %x; st.volatile.global.s32 [total], %x; ret; }}
.visible .entry peek(.param .u64 out, .param .u64 ns) {{ {_PAUSE}
    ld.param.u64 %a, [out]; ld.volatile.global.s32 %x, [total]; st.volatile.global.s32 [%a], %x; ret; }}
"""
SLOW_NS = 700_000
FRAMEWORKS = ("torch", "cupy", "jax")


@functools.cache
def language():
    return ricci.lang.loads("fn add(x: i32[1], y: i32[1]) -> i32[1] { x + y }").add


class Cell:
    """One int32 as a serial run has it, which several arrays may name."""

    def __init__(self, value=0, framework=None):
        self.value, self.framework = value, framework  # the one that can use it without Ricci
        self.debts = []  # events on chosen streams, which a framework must wait for before it uses the cell
        self.is_captured = self.is_exported = False
        self.replayers = set()  # the frameworks whose graphs have used it


class Named:
    def __init__(self, kind, array, cell):
        self.kind, self.array, self.cell = kind, array, cell


class Code:
    """A module, loaded before the program starts since loading waits for the GPU."""

    def __init__(self):
        self.module, self.total = ricci.load(PTX), Cell()
        for name in self.module:
            assert self.module[name].attributes


class Program:
    def __init__(self, world, seed, code):
        self.world, self.random, self.log = world, random.Random(seed), []
        self.reads_in_captures = world.is_simulated and seed % 4 == 1  # which hides other races, as it waits
        self.codes = [code, *([Code()] if seed % 8 == 0 else [])]
        self.arrays, self.graphs, self.frozen, self.handles, self.staged = [], [], [], [], []
        self.streams = [ricci.Stream(), ricci.Stream()]
        self.recording = None  # during a capture: its framework, its steps and its cells
        self.fork = self.brief = None  # of a capture: a stream that its user joined to it, and a module only it uses
        self.launched = []  # the cells that Ricci has been given since the latest capture began
        # Programs that keep to one stream and few kinds are the ones that take the fast paths.
        self.scatter = self.random.choice([0.1, 0.5, 0.8])
        self.kinds = ["ricci", *self.random.sample(["pinned", "pinned tensor", *FRAMEWORKS], self.random.randint(0, 5))]

    def run(self):
        weights = {self.launch: 30, self.new: 8, self.drop: 8, self.update: 8, self.read: 4, self.copy: 5, self.call: 5}
        weights |= {self.alias: 4, self.switch: 3, self.renew_stream: 2, self.capture: 3, self.replay: 8}
        weights |= {self.relaunch: 4, self.stage: 3, self.drop_graph: 1}
        try:
            for _ in range(4):
                self.new()
            for step in self.random.choices(list(weights), list(weights.values()), k=40):
                step()
            self.random.shuffle(self.arrays)
            for named in self.arrays:
                self.read(named)
        finally:
            self.close()

    def close(self):
        self.switch_to("torch", self.world.torch_stream())
        self.switch_to("cupy", self.world.cupy_stream("default"))
        for code in self.codes:
            code.total.debts, code.total.replayers = [], set()
        del self.arrays, self.graphs, self.frozen, self.streams, self.codes
        for handle in self.handles:
            self.world.destroy_handle(handle)

    def note(self, *words):
        self.log.append("  " * bool(self.recording) + " ".join(getattr(each, "kind", str(each)) for each in words))

    def pick(self, *kinds, but=()):
        """An array of one of the kinds, or of any. None if there is none."""
        fitting = [each for each in self.arrays if (not kinds or each.kind in kinds) and each.kind not in but]
        return self.random.choice(fitting) if fitting else None

    def chance(self, probability):
        return self.random.random() < probability

    def perform(self, effect, *cells):
        """Applies a step to the serial run, now or at each replay."""

        def step():
            target, value = effect()
            target.value = ctypes.c_int32(value).value

        if not self.recording:
            return step()
        self.recording[1].append(step)
        self.recording[2].extend(cells)
        for cell in cells:
            cell.is_captured = True

    @contextlib.contextmanager
    def some_stream(self, cells, by_option=True):
        """Yields a value for `stream=`, and may also open a `with` block."""
        kinds = ["own", "block", *(["torch", "cupy", "handle", "per thread"] if by_option else [])]
        kind = self.random.choice(kinds[:3] if self.recording else kinds) if self.chance(self.scatter) else None
        if self.fork and by_option and self.chance(0.4):
            kind = "fork"
        self.note("on", kind)
        if kind in (None, "fork"):
            yield kind and self.fork
            return
        if kind in ("own", "block"):
            stream = self.random.choice(self.streams)
            handle = stream.handle
        elif kind == "torch":
            stream = self.world.torch_stream(1)
            handle = stream.cuda_stream
        elif kind == "cupy":
            stream = self.world.cupy_stream("non-blocking")
            handle = stream.ptr
        else:
            stream = handle = self.world.new_handle() if kind == "handle" else 2
        is_block = kind == "block" or not by_option
        with stream if is_block else contextlib.nullcontext():
            yield None if is_block else stream
        if not self.recording:
            event = self.world.record(handle)
            for cell in cells:
                cell.debts.append(event)
        if kind == "handle":
            self.world.destroy_handle(handle)

    def pay(self, framework, cell):
        for event in cell.debts if framework != "jax" else ():
            self.world.follow(self.world.handle(framework), event)

    def new(self):
        kinds = [each for each in self.kinds if not self.recording or each == "ricci" or each == self.recording[0]]
        kind, value = self.random.choice(kinds), self.random.randrange(1000)
        self.note("new", kind)
        cell = Cell(value, "torch" if kind == "pinned tensor" else kind if kind in FRAMEWORKS else None)
        if kind == "ricci":
            with self.some_stream([cell], by_option=False):
                array = ricci.empty(1, "int32").fill(value)
        elif kind == "pinned":
            array = ricci.pinned(1, "int32").fill(value)
        else:
            array = self.world.new(kind, value, self.chance(0.5))
        self.perform(lambda: (cell, value), cell)
        self.arrays.append(Named(kind, array, cell))
        if self.recording and kind == "cupy":  # CuPy's graph would not keep it, unless Ricci uses it
            self.codes[0].module["peek"][1, 1](array, 0)
            total = self.codes[0].total
            self.perform(lambda: (cell, total.value), cell, total)

    def alias(self):
        named, code = self.pick("ricci", "pinned"), self.random.choice(self.codes)
        if named is None or self.chance(0.25):
            self.note("symbol")
            self.arrays.append(Named("symbol", code.module.symbol("total", "int32"), code.total))
        elif named.kind == "pinned":
            self.note("view")
            self.arrays.append(Named("view", np.asarray(named.array), named.cell))
            self.world.used_on_host(named.array.ptr, True)
        elif named.cell.framework is None:
            named.cell.framework = framework = self.random.choice(FRAMEWORKS[: 2 if named.cell.is_captured else 3])
            self.note("export to", framework)
            kind = "jax view" if framework == "jax" else framework
            self.arrays.append(Named(kind, self.world.alias(framework, named.array), named.cell))
            named.cell.debts *= named.cell.is_captured
            named.cell.is_exported = True

    def some_launch(self):
        """A kernel's name, its arrays, the cells that it uses, and what it does."""
        code, name = self.random.choice(self.codes), self.random.choice(["mix", "mix", "mix", "tally", "peek"])
        a, b, out, total = self.pick(), self.pick(), self.pick(but=("jax", "jax view")), code.total
        if name == "tally" or out is None:
            x = a.cell
            return code.module["tally"], [a], [x, total], lambda: (total, 5 * total.value + x.value)
        x, y, z = a.cell, b.cell, out.cell
        if name == "peek":
            return code.module["peek"], [out], [z, total], lambda: (z, total.value)
        mix = (code.module if self.brief is None else self.brief)["mix"]
        return mix, [a, b, out], [x, y, z], lambda: (z, 3 * x.value + y.value + 7 * z.value + 1)

    def launch(self):
        way = self.random.choice(["plain", "plain", "plain", "replay", "batch", "graph", "capture"])
        is_several = way in ("batch", "graph", "capture")
        launches = [self.some_launch() for _ in range(self.random.randint(1, 3) if is_several else 1)]
        cells, batch = [cell for each in launches for cell in each[2]], ricci.Batch()
        with self.some_stream(cells) as stream:
            with ricci.capture() if way == "capture" else contextlib.nullcontext() as graph:
                for kernel, arrays, _, _ in launches:
                    self.note(way, kernel.name, *arrays)
                    arguments = [*(each.array for each in arrays), SLOW_NS * self.chance(0.4)]
                    if way in ("batch", "graph"):
                        batch.add(kernel[1, 1], *arguments)
                    else:
                        branch = self.random.choice([None, *self.streams]) if graph else stream
                        kernel.configure(1, 1, stream=branch, replay=way == "replay")(*arguments)
            if way in ("graph", "capture"):
                self.frozen.append((graph or batch.graph(), [each[3] for each in launches], cells))
                self.frozen[-1][0].launch(stream)
            batch.submit(stream)
        for _, _, used, effect in launches:
            self.perform(effect, *used)
            self.launched += used

    def relaunch(self):
        if self.frozen:
            graph, effects, cells = self.random.choice(self.frozen)
            self.note("relaunch")
            with self.some_stream(cells) as stream:
                graph.launch(stream)
            for effect in effects:
                self.perform(effect, *cells)

    def forget(self, cell):
        """Before its array is donated or loses its storage, after which Ricci's graphs would refuse it."""
        self.frozen = [each for each in self.frozen if cell not in each[2]]

    def call(self):
        on_gpu = ("ricci", "torch", "cupy")
        x, y = self.pick(*on_gpu), self.pick(*on_gpu, "jax")
        if x is None or x.cell is y.cell:
            return
        a, b, donates = x.cell, y.cell, self.chance(0.5)
        result = a if donates else Cell()
        self.note("call", x, y, "donating" * donates)
        if self.recording and not donates:
            return  # its result would have no value until a replay
        with self.some_stream([a, b, result], by_option=False):
            array = language()(x.array, y.array, donate="x" if donates else ())
        self.perform(lambda: (result, a.value + b.value), a, b, result)
        if donates and x.kind == "ricci":
            x.array = array
        else:
            self.arrays.append(Named("result" if donates else "ricci", array, result))

    def copy(self):
        target, source = self.pick("ricci", "symbol", "result"), self.pick("ricci", "torch", "cupy", "jax", "pinned")
        if target is None:
            return
        a, value = target.cell, self.random.randrange(1000)
        b = source.cell if source and source.cell is not a and self.chance(0.7) else Cell(value)
        self.note("copy to", target, "from", source)
        with self.some_stream([a, b], by_option=False):
            target.array.copy_from(source.array) if source and b is source.cell else target.array.fill(value)
        self.perform(lambda: (a, b.value), a, b)

    def update(self):
        named = self.pick(*([self.recording[0]] if self.recording else FRAMEWORKS))
        if named is None or (named.kind == "jax" and named.cell.is_captured):
            return
        cell = named.cell
        self.note("update", named)
        if named.kind == "jax":
            self.forget(cell)
            named.cell = Cell(cell.value, "jax")
        if not self.recording:
            self.pay(named.kind, cell)
        elif cell not in self.launched:
            return  # a framework's graph keeps nothing alive by itself
        named.array, target = self.world.update(named.kind, named.array, self.chance(0.6)), named.cell
        self.perform(lambda: (target, 2 * target.value + 1), target)

    def stage(self):
        """PyTorch copies between a pinned tensor and the GPU, without waiting."""
        pair = [self.pick("torch"), self.pick("pinned tensor")]
        # PyTorch uses the stream again when it frees the pinned tensor, so it must not be one that gets destroyed.
        if None not in pair and self.world.handle("torch") not in self.handles:
            self.random.shuffle(pair)
            self.note("stage", *pair)
            target, source = (each.cell for each in pair)
            self.pay("torch", target)
            self.pay("torch", source)
            self.world.upload(*(each.array for each in pair))
            self.perform(lambda: (target, source.value))
            self.staged += [each.array for each in pair if each.kind != "torch"]  # as PyTorch itself holds it

    def read(self, named=None):
        named = named or self.pick()
        self.note("read", named)
        if named.kind in (*FRAMEWORKS, "jax view") and self.chance(0.5):
            self.pay(named.cell.framework, named.cell)
            value = self.world.read(named.cell.framework, named.array)
        else:
            with self.some_stream([], by_option=False):
                array = named.array if isinstance(named.array, ricci.Array) else ricci.array(named.array)
                value = array.numpy()[0]
            if named.kind == "pinned":
                self.world.used_on_host(array.ptr, False)
        assert value == named.cell.value

    def read_in_capture(self):
        """For another thread, which must wait for earlier work on the stream that is now being captured."""
        for named in self.arrays:
            if named.kind == "ricci" and not (named.cell.is_captured or named.cell.is_exported):
                with self.streams[0]:
                    assert named.array.numpy()[0] == named.cell.value

    def drop(self):
        if len(self.codes) > 1 and self.chance(0.3):
            self.note("drop a module")
            self.codes.pop()
        if len(self.arrays) <= 2:
            return
        named = self.arrays.pop(self.random.randrange(len(self.arrays)))
        how = self.random.choice(["plainly", "resize", "replace"])
        is_alone = not named.cell.is_exported and all(each.cell is not named.cell for each in self.arrays)
        is_alone &= all(each is not named.array for each in self.staged)
        if named.kind not in ("torch", "jax", "pinned tensor") or not is_alone or self.recording:
            how = "plainly"
        elif how == "resize" and (named.kind == "jax" or named.cell.is_captured):
            how = "replace"
        self.note("drop", named, how)
        if how != "plainly":
            self.forget(named.cell)
            self.world.take_storage(named.kind, named.array, how)
        kind = named.kind
        del named
        if not self.recording:  # whatever takes over the memory gets another value
            if kind in (*FRAMEWORKS, "pinned tensor"):
                self.world.new(kind, -1)
            else:
                ricci.empty(1, "int32").fill(-1)

    def switch_to(self, framework, stream):
        event = self.world.record(self.world.handle(framework))
        self.world.make_current(framework, stream)
        self.world.follow(self.world.handle(framework), event)

    def switch(self):
        kind = self.random.choice(["default", "pool", "wrapped", "blocking", "non-blocking", "per thread"])
        self.note("switch to", kind)
        if kind == "wrapped":
            self.handles.append(self.world.new_handle())
            self.switch_to("torch", self.world.torch_stream(handle=self.handles[-1]))
        elif kind == "pool" or (kind == "default" and self.chance(0.5)):
            self.switch_to("torch", self.world.torch_stream(0 if kind == "pool" else None))
        else:
            self.switch_to("cupy", self.world.cupy_stream(kind))

    def renew_stream(self):
        self.note("renew a stream")
        self.streams.pop(0).close()
        self.streams.append(ricci.Stream())

    def capture(self):
        framework = self.random.choice(["torch", "cupy"])
        self.note("capture with", framework)
        self.recording = recording = framework, [], []
        self.launched = []
        weights = {self.launch: 10, self.new: 3, self.drop: 3, self.update: 2, self.copy: 2, self.call: 2}
        weights |= {self.relaunch: 1, self.renew_stream: 1}
        if self.chance(0.3):
            self.handles.append(self.world.new_handle())
            self.fork = self.handles[-1]
        if self.chance(0.2):
            self.brief = ricci.load(WITHOUT_VARIABLES)
            assert self.brief["mix"].attributes
        with self.world.capture(framework, graphs := []):
            if self.reads_in_captures:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(self.read_in_capture).result()
            if self.fork:
                self.world.follow(self.fork, self.world.record(self.world.handle(framework)))
            for step in self.random.choices(list(weights), list(weights.values()), k=self.random.randint(1, 8)):
                step()
            if self.fork:
                self.world.follow(self.world.handle(framework), self.world.record(self.fork))
        self.recording = self.fork = None
        if self.brief is not None:
            self.note("drop its module")
            self.brief = None
            gc.collect(0)
            ricci.synchronize()  # which unloads what nobody keeps
        # Nobody can make JAX wait for another framework's replay.
        self.arrays = [each for each in self.arrays if each.kind != "jax view" or not each.cell.is_captured]
        for cell in recording[2]:
            if cell.is_exported and cell.framework == "jax":
                self.forget(cell)
        if not self.arrays:
            self.new()
        self.graphs.append((*graphs, *recording[1:]))
        self.replay(self.graphs[-1])  # which gives the new arrays their values

    def replay(self, chosen=None):
        if not self.graphs:
            return
        graph, steps, cells = chosen or self.random.choice(self.graphs)
        self.note("replay with", graph.framework)
        own, other = graph.framework, "cupy" if graph.framework == "torch" else "torch"
        # Ricci has no part in what two frameworks do to the same memory.
        is_shared = any(other in (cell.framework, *cell.replayers) for cell in cells)
        for cell in cells:
            cell.replayers.add(own)
            self.pay(own, cell)
        if is_shared:
            self.world.follow(self.world.handle(own), self.world.record(self.world.handle(other)))
        graph.replay()
        if is_shared:
            self.world.follow(self.world.handle(other), self.world.record(self.world.handle(own)))
        for step in steps:
            step()

    def drop_graph(self):
        if self.graphs:
            self.note("drop a graph")
            self.graphs.pop(self.random.randrange(len(self.graphs)))


def run_programs(world, seeds):
    code = Code()
    with ricci.Stream():  # the first call of each form compiles, and waits
        for donate in ((), "x"):
            language()(ricci.zeros(1, "int32"), ricci.zeros(1, "int32"), donate=donate)
    for seed in seeds:
        program = Program(world, seed, code)
        try:
            try:
                program.run()
            finally:
                ricci.synchronize()
                program.staged.clear()
                world.verify()
        except Exception as error:
            raise AssertionError("\n".join([f"Program {seed} failed:", *program.log[-60:]])) from error
