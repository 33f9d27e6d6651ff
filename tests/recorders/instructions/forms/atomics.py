"""atom and red on a cell of the thread's own. The first operand starts in the cell, and the last result ends there."""

from recorders.instructions.formats import width
from recorders.instructions.forms.form import Form, expand
from recorders.instructions.values import columns, lane

HALVES = "{f16,bf16,f16x2,bf16x2}"
REDUCTIONS = "{and,or,xor}.b{32,64} add.{u32,s32,u64,f32,f64} {inc,dec}.u32 {min,max}.{s,u}{32,64} add.noftz." + HALVES
VECTORS = "add.v{2,4}.f32 {add,min,max}.noftz.{v{2,4}." + HALVES + ",v8.{f16,bf16}}"


def _group(role, first, count):
    names = ", ".join(f"${role}{first + index}" for index in range(count))
    return f"{{{names}}}" if count > 1 else names


def _access(instruction, space, note=""):
    """With a note, the instruction reaches `space` through a generic address."""
    *_, vector, kind = instruction.split(".")
    wide = kind == "b128"
    count = 2 if wide else int(vector[1]) if vector in ("v2", "v4", "v8") else 1
    kind = "b64" if wide else kind
    arity = 3 if ".cas." in instruction else 2
    returns = instruction.startswith("atom")
    inputs = [lane(column, index) for column in columns(*[kind] * arity) for index in range(count)]
    if wide:
        # Halves that are rows apart would hardly ever both match. Every third row differs in the upper half alone.
        inputs[3] = inputs[1].copy()
        inputs[3][::3] += 1

    sources = [_group("a", index * count, count) for index in range(1, arity)]
    returned, address = _group("d", 0, count), f"[%{space}_{'generic' if note else 'cell'}]"
    if wide:
        lines = [f"mov.b128 %wide{index + 1}, {source};" for index, source in enumerate(sources)]
        listed = ", ".join(f"%wide{index}" for index in range(1, arity))
        lines += [f"{instruction} %wide0, {address}, {listed};", f"mov.b128 {returned}, %wide0;"]
    else:
        lines = [f"{instruction} {', '.join([returned] * returns + [address, *sources])};"]
    # Volatile, so that ptxas leaves the work to the memory's own arithmetic.
    access = f"volatile.{space}.b{width(kind)}"
    places = [f"[%{space}_cell+{index * width(kind) // 8}]" for index in range(count)]
    stores = [f"st.{access} {place}, $a{index};" for index, place in enumerate(places)]
    loads = [f"ld.{access} $d{count * returns + index}, {place};" for index, place in enumerate(places)]
    body = " ".join(stores + lines + loads)
    results = (kind,) * count * (1 + returns)
    return Form(f"{instruction} {note}".strip(), results, (kind,) * len(inputs), tuple(inputs), body)


def scalar():
    for space in ("global", "shared"):
        patterns = [f"{{atom,red}}.{space}.{each}" for each in REDUCTIONS.split()]
        patterns += [f"atom.{space}.{{cas.b{{16,32,64}},exch.b{{32,64}}}}"]
        patterns += [f"atom.{{relaxed.cta,acq_rel.gpu}}.{space}.add.u32 red.release.sys.{space}.add.u32"]
        for instruction in expand(" ".join(patterns)):
            yield _access(instruction, space)
        for instruction in expand("{atom,red}.add.{u32,f32,f64,noftz.f16,noftz.bf16x2} atom.cas.b32"):
            yield _access(instruction, space, f"generic to {space}")


def wide():
    for instruction in expand(" ".join(f"{{atom,red}}.global.{each}" for each in VECTORS.split())):
        yield _access(instruction, "global")
    for space in ("global", "shared"):
        for instruction in expand(f"atom.{space}.{{cas,exch}}.b128"):
            yield _access(instruction, space)
