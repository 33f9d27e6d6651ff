"""Checks Adam's options, works out its coefficients, and picks the kernel that suits the call."""

import numbers

from cpython.object cimport PyObject
from libc.math cimport INFINITY, pow, sqrt
from libc.stdint cimport uint32_t, uint64_t

from ricci._core.device.device cimport Device, current
from ricci._core.memory.views cimport FORM_OTHER, FORM_STRIDED, Reader, Strided, View, find_reader, read_array
from ricci.templates._binding cimport Binder

from ricci._base.wording import describe, suggestion
from ricci.errors import ArgumentError
from ricci.templates.reports import Report, reports

cdef dict defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "decoupled": False}
GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly


cdef class AdamBinder(Binder):
    """A subclass gives `_variant(moments, step, lr)`, which takes dtype codes, with 0 for what is no array."""

    cdef dict variants  # each with whether it dithers

    def __cinit__(self):
        self.variants = {}

    cdef object bound(self, tuple args, dict options, bint launches):
        for name in options:
            if name not in defaults:
                remedy = suggestion(name, defaults) or f" Its options are {', '.join(defaults)}."
                raise ArgumentError(f"adam has no option {name!r}.{remedy}")
        if len(args) != 5:
            self._check_call(args, {})
        options = {**defaults, **options}
        step, lr, betas, decoupled = args[4], options["lr"], options["betas"], options["decoupled"]
        if not isinstance(decoupled, bool):
            raise ArgumentError(f"adam: decoupled is {describe(decoupled)}. Pass True or False.")
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise ArgumentError(f"adam: betas is {describe(betas)}. Pass two numbers, such as (0.9, 0.999).")
        cdef double beta1 = bounded("a beta", betas[0], 1), beta2 = bounded("a beta", betas[1], 1)
        cdef double eps = bounded("eps", options["eps"], INFINITY)
        cdef double weight_decay = bounded("weight_decay", options["weight_decay"], INFINITY)
        # Added to the gradient, or taken off the weight.
        cdef double penalty = 0 if decoupled else weight_decay, decay = weight_decay if decoupled else 0
        moments = args[2][0] if isinstance(args[2], (list, tuple)) and args[2] else args[2]
        cdef PyObject* device = NULL
        codes = dtype_of(moments, "exp_avg", &device), dtype_of(step, "step", &device), dtype_of(lr, "lr", &device)
        known = self.variants.get(codes)
        if known is None:
            known = self.variants[codes] = self._variant(*codes)
        cdef Binder variant = <Binder?>known[0]
        step, lr = step if codes[1] else checked_step(step), lr if codes[2] else bounded("lr", lr, INFINITY)
        if codes[1] or codes[2]:
            report = report_address(<Device>device if device != NULL else current())
            return variant.bind_arrays(
                (*args[:4], step, lr, 1 - beta1, beta2, 1 - beta2, eps, penalty, decay, report), launches)
        cdef double rate = lr, count = step
        step_size, correction = rate / (1 - pow(beta1, count)), 1 / sqrt(1 - pow(beta2, count))
        dither = (<uint32_t>(<uint64_t>step * <uint64_t>GOLDEN) >> 16,) if known[1] else ()
        scalars = step_size, 1 - beta1, beta2, 1 - beta2, correction, eps, penalty, 1 - rate * decay
        return variant.bind_arrays((*args[:4], *scalars, *dither), launches)


cdef object report_address(Device device):
    """Raises first for an earlier call that has reported."""
    report = reports.get(device) or reports.setdefault(device, Report(device))
    if report.word.value:
        report.check()
    return report.address


cdef uint32_t dtype_of(object value, str name, PyObject** device) except? 0:
    """0 unless it is an array. The first array that has a device gives `device`."""
    cdef Reader reader
    cdef View view
    if type(value) is int or type(value) is float:
        return 0
    find_reader(value, &reader)
    if reader.form == FORM_STRIDED:
        return dtype_of((<Strided>value).array, name, device)
    if reader.form >= FORM_OTHER:
        return 0
    read_array(value, &reader, &view, None, "adam, argument " + name)
    device[0] = device[0] if device[0] != NULL else view.device
    return view.dtype


cdef object checked_step(object step):
    is_integer = type(step) is int or (isinstance(step, numbers.Integral) and not isinstance(step, bool))
    if not is_integer or not 1 <= int(step) < 2**63:
        raise ArgumentError(f"adam: step is {describe(step)}. Pass an integer that counts from 1, or an array of one.")
    return int(step)


cdef double bounded(str name, object value, double limit) except -1:
    if not (type(value) in (float, int) or isinstance(value, numbers.Real)) or not 0 <= float(value) < limit:
        raise ArgumentError(
            f"adam: {name} is {describe(value)}. Pass a number that is 0 or more, and below {limit:g}.")
    return float(value)
