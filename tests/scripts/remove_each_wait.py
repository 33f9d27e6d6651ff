"""Removes each wait and hold from a copy of the core in turn, and checks that the ordering tests then fail.

It takes some minutes, and needs Cython and setuptools. Arguments narrow it to the cases that contain one of them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# In each file of ricci/_core: a piece of code, and what takes its place.
CASES = {
    "memory/ordering.pyx": [
        ("(<Usage>operand.usage).order(stream, operand.written)", "pass"),
        ("stream.wait(timeline, tick)", "pass"),
        ("stream.wait_stream(work.origin)", "pass"),
        ("stream.wait_stream(home.stream)", "pass"),
        ("(<Usage>usage).order(stream, operand.written)", "pass"),
        ("usages.append(capture.usage_of(None))", "pass"),
        ("self.origin.wait_stream(stream)", "pass"),
        ("home.stream.wait(stream.timeline, tick)", "pass"),
        ("return home.stream.timeline.is_captured", "return False"),
        ("home.following == ALWAYS or not work.user_chose", "not work.user_chose"),
        ("if may_be_used_by(&operand, framework):", "if False:"),
        ("or (may and (<Usage>operand.usage).graphs)", ""),
        ("note_use(<Usage>operand.usage, stream.timeline, tick, operand.written)", "pass"),
        ("hold(work.stream.timeline, tick, kept, spans)", "hold(work.stream.timeline, tick, None, spans)"),
        ("capture.keep(keeper)", "pass"),
        ("(<Usage>operand.usage).finish(operand.written)", "pass"),
        ("framework.current_stream(gpu_of_context()).drain()", "pass"),
        ("timeline.finish(tick)", "pass"),
        ("captured = captured_stream(work.stream.device)", "captured = None"),
    ],
    "launch/side_stream.pyx": [
        ("side.wait_stream(home)", "pass"),
        ("<object>argument.array, side, False)", "<object>argument.array, side, True)"),
        ("hold(side.timeline, tick, kept, spans)", "hold(side.timeline, tick, None, spans)"),
        ("hold(side.timeline, tick, kept, spans)", "hold(side.timeline, tick, kept, None)"),
        (" or len(holding) > 1 or (holding and holding[0] is not side.timeline)", ""),
    ],
    "memory/allocation.pyx": [
        ("hold(access.timeline, access.used, memory, None)", "pass"),
        ("    if is_deferred:\n", "    if False:\n"),
        (
            "    note_use(allocation.usage, stream.timeline, advance(stream.timeline, launch_flags()), True)\n    if",
            "    if",
        ),
    ],
    "memory/export.pyx": [
        ('NULL, "export", True)', 'NULL, "export", False)'),
        ("allocation.usage.consumers |= framework.bit", "pass"),
        ("usage.consumers | framework.bit, True", "usage.consumers, False"),
    ],
    "memory/transfer.pyx": [("    copy.stream.synchronize()\n    release", "    release")],
    "memory/output_pool.pyx": [
        ("allocation.framework, allocation.donor = <Framework>reader.framework, found.array", "pass")
    ],
    "memory/views.pyx": [('options["stream"] = <size_t>ready_on.handle or LEGACY_STREAM', 'options["stream"] = -1')],
    "memory/adapters/torch.pyx": [
        ("record_stream(tensor, immortal_follower(stream))", "pass"),
        ("recorded_storages[storage._cdata] = storage", "pass"),
        ("first.to(stream.device, non_blocking=True)", "pass"),
        ("        return tensor.untyped_storage()\n", "        return tensor\n"),
    ],
    "device/pool.pyx": [("spare.usage.timeline is timeline or", "True or")],
    "memory/adapters/jax.pyx": [
        ("if may_be_pending and not array.is_ready():", "if False:"),
        ("return array.__dlpack__()", "return array"),
    ],
    "device/handles.pyx": [("timeline.follower.wait(timeline, timeline.queued)", "pass")],
    "device/timeline.pyx": [
        ("            return wait_for_device(self.device, True)\n", "            return 0\n"),
        ("            return other.finish(tick)\n", "            return 0\n"),
        ("return other.drain()", "return 0"),
    ],
    "device/usage.pyx": [("stream.wait(access.timeline, access.used if writes else", "stream.wait(access.timeline,")],
    "device/disposal.pyx": [("wait_for_device(device, spares_captures)", "pass")],
    "launch/launcher.pyx": [
        ("work.capture.keep(function)", "pass"),
        ("add_variables(operands, function.variables, function, function.writes_variables)", "pass"),
        ("note_allocation(argument.allocation, timeline, tick, argument.written)", "pass"),
        ("note_use(<Usage>recent.variables, timeline, tick, function.writes_variables)", "pass"),
    ],
    "launch/recording.pyx": [
        ("work.capture.keep(sequence.functions)", "pass"),
        ("add_variables(&operands, function.variables, function, function.writes_variables)", "pass"),
        ("note_allocation(use.allocation, timeline, tick, use.written)", "pass"),
        ("note_use(function.variables, timeline, tick, function.writes_variables)", "pass"),
    ],
}


def tests_pass(copy):
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(build, cwd=copy, check=True, capture_output=True)
    environment = {**os.environ, "PYTHONPATH": str(copy), "RICCI_TEST_STANDIN": "1"}
    runs = [
        (
            ["tests/core/memory/test_beside_frameworks.py", "-k", "random_programs or side_stream"],
            {"RICCI_TEST_SIMULATOR": "1"},
        ),
        (["tests/core/memory/test_pool.py"], {}),  # the programs miss memory that is reused too early
    ]
    for words, more in runs:
        test = [sys.executable, "-m", "pytest", "-qx", *words]
        if subprocess.run(test, cwd=copy, env=environment | more, capture_output=True).returncode:
            return False
    return True


with tempfile.TemporaryDirectory() as scratch:
    copy, missed = Path(scratch, "ricci"), 0
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    (copy / "setup.py").write_text((ROOT / "setup.py").read_text().replace('"-O2"', '"-O0"'))
    if not tests_pass(copy):
        sys.exit("The tests fail with nothing removed.")
    for name, cases in CASES.items():
        path = copy / "ricci/_core" / name
        whole = path.read_text()
        for piece, replacement in cases:
            if whole.count(piece) != 1:
                sys.exit(f"{name} has {piece!r} {whole.count(piece)} times. Bring this list up to date.")
            if not sys.argv[1:] or any(word in name + piece for word in sys.argv[1:]):
                path.write_text(whole.replace(piece, replacement))
                missed += (passes := tests_pass(copy))
                print("MISSED" if passes else "caught", name, piece.strip().splitlines()[0], flush=True)
        if path.read_text() != whole:
            path.write_text(whole)
    sys.exit(bool(missed))
