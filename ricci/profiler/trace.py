"""Writes launches in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from ricci.profiler import _activity
from ricci.profiler.summary import KernelTimes, summarize

_REFERENCE_PROCESS, _FIRST_GPU_PROCESS = 1, 2


def write(file: BinaryIO, accumulators: Mapping[bool, _activity.Accumulator], dropped: int) -> None:
    """`accumulators` are keyed by whether they hold CPU times."""
    launches: list[tuple[tuple[int, ...], KernelTimes]] = []
    total = 0
    for on_cpu, accumulator in accumulators.items():
        # Launches first, so that none names a kernel that arrived in between.
        packed, kernels = accumulator.launches(), summarize(accumulator, on_cpu)
        unpacked = struct.iter_unpack(_activity.LAUNCH_FORMAT, packed)
        launches += [(launch, kernels[launch[2]]) for launch in unpacked if launch[2] in kernels]
        total += sum(each.count for each in kernels.values())
    launches.sort(key=lambda each: each[0][0])
    notes = {"launches": total, "launches_in_trace": len(launches), "dropped": dropped}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(notes)}, "traceEvents": ['.encode())
    for index, event in enumerate(_events(launches)):
        file.write(f"{',' if index else ''}\n{json.dumps(event)}".encode())
    file.write(b"\n]}\n")


def _events(launches: list[tuple[tuple[int, ...], KernelTimes]]) -> Iterator[dict[str, Any]]:
    # Slices on one track must nest, but a graph's branches and dependent launches overlap on one stream.
    lanes: dict[tuple[int, int], dict[int, int]] = {}  # for each stream, when each of its tracks is free
    tracks = 0
    # A double cannot hold nanoseconds since 1970.
    origin = launches[0][0][0] if launches else 0
    for (start, duration, _, device, stream, shared, *shape), kernel in launches:
        process = _REFERENCE_PROCESS if kernel.on_cpu else _FIRST_GPU_PROCESS + device
        if (process, stream) not in lanes:
            label = "Reference device (CPU times)" if kernel.on_cpu else f"GPU {device}"
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": label}}
        free_at = lanes.setdefault((process, stream), {})
        track = next((each for each, end in free_at.items() if end <= start), None)
        if track is None:
            track = tracks = tracks + 1
            label = "kernels" if kernel.on_cpu else f"stream {stream}"
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": label}}
        free_at[track] = start + duration
        yield {
            "ph": "X",
            "cat": "kernel",
            "name": kernel.name,
            "pid": process,
            "tid": track,
            "ts": (start - origin) / 1000,
            "dur": duration / 1000,
            "args": {"grid": shape[:3], "block": shape[3:], "shared_bytes": shared, "registers": kernel.registers},
        }
