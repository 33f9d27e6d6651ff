"""Writes one kernel for many forms, and lays out its buffers.

Both buffers are columns laid end to end, each with one element for each thread. A column is a multiple of 256 bytes
long, so every element is aligned.
"""

import re

import numpy as np

from recorders.instructions.formats import storage, width

BLOCK = 256
CELL = 16  # The bytes that each thread has to itself, in global and in shared memory.
FORMS_PER_KERNEL = 32

HEAD = f"""\
.version 8.5
.target sm_90
.address_size 64

.visible .entry forms(.param .u64 inputs, .param .u64 outputs, .param .u64 cells)
.maxntid {BLOCK}, 1, 1
{{
    .shared .align {CELL} .b8 shared_cells[{BLOCK * CELL}];
    .reg .pred %pred_<32>;
    .reg .b8 %b8_<32>;
    .reg .b16 %b16_<32>, %byte;
    .reg .b32 %b32_<32>, %flag, %thread, %block, %row, %shared_cell;
    .reg .b64 %b64_<32>, %base, %in<9>, %out<9>, %global_cell, %global_generic, %shared_generic;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %row, %block, {BLOCK}, %thread;
"""

CELLS = f"""\
    ld.param.u64 %base, [cells];
    mad.wide.u32 %global_generic, %row, {CELL}, %base;
    cvta.to.global.u64 %global_cell, %global_generic;
    mov.u32 %shared_cell, shared_cells;
    mad.lo.u32 %shared_cell, %thread, {CELL}, %shared_cell;
    cvt.u64.u32 %base, %shared_cell;
    cvta.shared.u64 %shared_generic, %base;
"""


def _register(kind, index):
    return f"%pred_{index}" if kind == "pred" else f"%b{width(kind)}_{index}"


class Kernel:
    """`ptx` reads `inputs`, and writes `output_size` bytes that `unpack` divides among the forms."""

    def __init__(self, forms):
        self.forms = forms
        (self.threads,) = {len(column) for form in forms for column in form.inputs}
        assert self.threads % BLOCK == 0
        self.output_size = 0
        self._inputs = bytearray()
        self._offsets = {}
        body = "".join(f"    {line}\n" for form in forms for line in self._lines(form))
        self.inputs = np.frombuffer(self._inputs, np.uint8)
        self.ptx = f"{HEAD}{self._prologue(body)}{body}    ret;\n}}\n"

    def unpack(self, output):
        """For each form, a tuple with a column for each result."""
        offset, unpacked = 0, []
        for form in self.forms:
            columns = []
            for kind in form.results:
                columns.append(np.frombuffer(output, storage(kind), self.threads, offset))
                offset += columns[-1].nbytes
            unpacked.append(tuple(columns))
        return unpacked

    @staticmethod
    def _prologue(body):
        """Has only what the body uses, so that an executor's gap in one family does not fail them all."""
        lines = [".reg .b128 %wide<3>;"] * ("%wide" in body)
        for role in ("in", "out"):
            lines += [f"ld.param.u64 %base, [{role}puts];", "cvta.to.global.u64 %base, %base;"]
            lines += [f"mad.wide.u32 %{role}{size}, %row, {size}, %base;" for size in (1, 2, 4, 8)]
        return "".join(f"    {line}\n" for line in lines) + CELLS * ("_cell" in body)

    def _lines(self, form):
        operands = [_register(kind, index) for index, kind in enumerate(form.operands)]
        results = [_register(kind, 16 + index) for index, kind in enumerate(form.results)]
        yield f"// {form.name}"
        for kind, register, column in zip(form.operands, operands, form.inputs, strict=True):
            assert column.dtype == storage(kind), form.name
            address = f"[%in{column.itemsize}+{self._place(column)}]"
            if kind == "pred":
                yield from (f"ld.global.u8 %byte, {address};", f"setp.ne.u16 {register}, %byte, 0;")
            else:
                yield f"ld.global.b{width(kind)} {register}, {address};"
        names = {"a": operands, "d": results}
        body = re.sub(r"\$([ad])(\d+)", lambda match: names[match[1]][int(match[2])], form.body)
        yield from re.split(r"(?<=;) +", body)
        for kind, register in zip(form.results, results, strict=True):
            size = width(kind) // 8
            address = f"[%out{size}+{self.output_size}]"
            self.output_size += size * self.threads
            if kind == "pred":
                yield from (f"selp.u16 %byte, 1, 0, {register};", f"st.global.u8 {address}, %byte;")
            else:
                yield f"st.global.b{width(kind)} {address}, {register};"

    def _place(self, column):
        data = column.tobytes()
        if data not in self._offsets:
            self._offsets[data] = len(self._inputs)
            self._inputs += data
        return self._offsets[data]


def kernels(forms):
    for threads in sorted({form.threads for form in forms}):
        alike = [form for form in forms if form.threads == threads]
        for start in range(0, len(alike), FORMS_PER_KERNEL):
            yield Kernel(alike[start : start + FORMS_PER_KERNEL])
