"""Kernels that report the exact bytes of their parameters."""

import re

import pytest

import ricci

HEADER = ".version 8.1\n.target sm_70\n.address_size 64\n"
RAW_KINDS = ("sized", "bytes", "vector", "complex")


def size_of(ptx_type):
    """For types such as "f32", "u64 .ptr" and "b8[24]"."""
    bits, length = re.match(r"[a-z]+(\d+)(?:\[(\d+)\])?", ptx_type).groups()
    return int(bits) // 8 * int(length or 1)


def echo_ptx(types, name="echo", directives=""):
    declarations, body, offset = [], [], 0
    for index, ptx_type in enumerate(types):
        scalar, bracket, length = ptx_type.partition("[")
        declarations.append(f".param .{scalar} p{index}{bracket}{length}")
        size = size_of(ptx_type)
        if size <= 8:
            for at in range(size):
                body.append(f"ld.param.u8 %byte, [p{index}+{at}]; st.global.u8 [received+{offset + at}], %byte;")
        else:
            body.append(
                f"mov.u64 %from, p{index}; mov.u64 %to, received; add.u64 %to, %to, {offset}; mov.u32 %left, {size};\n"
                f"COPY{index}: ld.param.u8 %byte, [%from]; st.global.u8 [%to], %byte; add.u64 %from, %from, 1;\n"
                "add.u64 %to, %to, 1; sub.u32 %left, %left, 1; setp.ne.u32 %more, %left, 0;\n"
                f"@%more bra COPY{index};"
            )
        offset += size
    return (
        f"{HEADER}.visible .global .b8 received[{offset + 1}];\n"
        f".visible .entry {name}({', '.join(declarations)}) {directives} {{\n"
        ".reg .u16 %byte; .reg .u32 %left; .reg .u64 %from, %to; .reg .pred %more;\n"
        + "\n".join(body)
        + f"\nmov.u16 %byte, 1; st.global.u8 [received+{offset}], %byte;\nret;\n}}\n"
    )


def writer_ptx(types):
    """Like `echo_ptx`, but it writes through each 64-bit parameter, and has no variable to order its launches."""
    stores = [f"ld.param.u64 %a, [p{at}]; st.global.u8 [%a], 0;" for at, each in enumerate(types) if each == "u64"]
    declarations = ", ".join(f".param .{each} p{at}" for at, each in enumerate(types))
    return f"{HEADER}.visible .entry echo({declarations}) {{ .reg .u64 %a; {' '.join(stores)} ret; }}\n"


class Echo:
    def __init__(self, standin, types, signature=None, name="echo", directives=""):
        self.standin = standin
        self.sizes = [size_of(each) for each in types]
        self.module = ricci.load(echo_ptx(types, name, directives))
        self.kernel = self.module.kernel(name, signature)
        # After one launch, a call tries the fast path first; `repeat` always takes the general one.
        self(*(bytes(each.size) if each._kind in RAW_KINDS else 0 for each in self.kernel.params))

    def __call__(self, *args):
        """Each parameter's bytes, as the kernel got them by both paths."""
        self._prepare()
        self.kernel[1, 1].repeat(1, *args)
        received = self._received()
        self._prepare()
        self.kernel[1, 1](*args)
        assert self._received() == received
        return received

    def refuses(self, message, *args):
        """Asserts an `ArgumentError` that matches `message`, with nothing launched."""
        self._prepare()
        with pytest.raises(ricci.ArgumentError, match=message):
            self.kernel[1, 1](*args)
        assert self._received() is None

    def _prepare(self):
        if self.standin:
            self.standin.expect(self.sizes)
            self.standin.log()
        else:
            self.module.symbol("received", "uint8").fill(0)

    def _received(self):
        if self.standin:
            self.standin.expect([])
            launches = self.standin.log("launch")
            return [bytes.fromhex(each) for each in launches[0]["parameters"]] if launches else None
        data = self.module.symbol("received", "uint8").numpy().tobytes()
        starts = [sum(self.sizes[:index]) for index in range(len(self.sizes))]
        return [data[at : at + size] for at, size in zip(starts, self.sizes, strict=True)] if data[-1] else None


def address(value):
    return value.to_bytes(8, "little")
