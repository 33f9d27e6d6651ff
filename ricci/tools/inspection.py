"""`ricci inspect`: describes a file of GPU code, and whether this machine can run it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ricci._base import libcuda
from ricci._base.wording import printable
from ricci._core.device.device import cuda_driver
from ricci._core.device.device import device as find_device
from ricci._core.device.device import devices as find_devices
from ricci.errors import ArgumentError, RicciError
from ricci.ptx import demangling
from ricci.ptx.image import Entry, Image
from ricci.ptx.isa import dotted, requirement
from ricci.reference.driver.library import Library
from ricci.runtime import param_types
from ricci.runtime.bundle import Variant
from ricci.runtime.code import Code
from ricci.runtime.module import read_bundle

__all__: list[str] = []


def describe(path: Path) -> Iterator[str]:
    bundle, name = read_bundle(path)
    for variant in bundle.variants:
        yield from _describe_variant(variant, name)


def _describe_variant(variant: Variant, name: str) -> Iterator[str]:
    image = variant.image
    yield f"{name}: {image.format}{' and machine code' if variant.machine_code else ''}"
    if image.version:
        needs = f", which needs {requirement(image.version)}" if image.version >= (8, 1) else ""
        yield f"ISA version: {dotted(image.version)}{needs}"
    yield f"Target: {', '.join(dict.fromkeys(image.ptx_targets + image.cubin_targets))}"
    if image.entries is None:
        yield "Entries: compressed, so only the driver can list them"
    else:
        yield f"Entries: {len(image.entries)}"
        for entry in image.entries.values():
            yield from map(printable, _describe_entry(entry))
    yield from _verdicts(variant, name)
    yield f"Runs on the reference device: {_reference_verdict(image)}"


def _describe_entry(entry: Entry) -> Iterator[str]:
    try:
        yield f"  {entry.name}({', '.join(map(str, param_types.resolve(entry, None)))})"
    except ArgumentError:  # its bundle has no types for it
        yield f"  {entry.name}"
    if demangled := demangling.demangle(entry.name):
        yield f"    C++ name: {demangled.name}"
    if entry.required_block:
        yield f"    requires the block {entry.required_block}"
    if entry.max_threads:
        yield f"    at most {entry.max_threads} threads a block"


def _reference_verdict(image: Image) -> str:
    try:
        library = Library(image.data)
        lacks = {name: kernel.linked.unsupported for name in image.entries or () if (kernel := library.kernel(name))}
    except RicciError as error:
        return f"no, {error}"
    refused = [f"{name} needs {', '.join(list(needs)[:4])}" for name, needs in lacks.items() if needs]
    return f"{'no' if len(refused) == len(lacks) else 'in part'}. {'; '.join(refused)}." if refused else "yes"


def _verdicts(variant: Variant, name: str) -> Iterator[str]:
    try:
        if cuda_driver() is None:
            raise libcuda.missing_driver()
        gpus = find_devices() or [find_device(0)]
    except RicciError as error:
        yield f"Runs on a GPU here: no. {error}"
        return
    for gpu in gpus:
        try:
            with gpu:
                Code(variant.image, name, variant.machine_code).library(gpu)
        except RicciError as error:
            yield f"Runs on {gpu}: no. {error}"
        else:
            yield f"Runs on {gpu}: yes"
