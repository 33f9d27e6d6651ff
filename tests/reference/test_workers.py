"""A program is constant: all that changes during a launch belongs to a worker."""

import numpy as np
from support.kernels import from_ptx

from ricci.reference.engine._engine import Worker
from ricci.reference.engine.enums import AccessKind, Reason
from ricci.reference.run import launch
from ricci.reference.state import launch as state

# Each block adds 32 to the total, by way of its registers and shared memory.
COUNT = """.shared .u32 s; st.shared.u32 [s], 0; bar.sync 0; red.shared.add.u32 [s], 1; bar.sync 0;
    ld.shared.u32 %r1, [s]; setp.eq.u32 %p0, %r0, 0; @%p0 red.global.add.u32 [%d0], %r1;"""


def test_a_second_worker_can_run_a_program_in_the_middle_of_the_first(reference, monkeypatch):
    programs, endings = [], []

    def noting_program(program, on_access):
        programs.append(program)
        return Worker(program, on_access)

    def run_another(linked, access):
        if access.kind == AccessKind.ATOMIC and not endings:
            endings.append(Worker(programs[0]).resume(10_000))

    monkeypatch.setattr(state, "Worker", noting_program)
    monkeypatch.setattr(launch, "watch", run_another)
    total = np.zeros(1, "uint32")
    from_ptx(COUNT)[3, 32](total)
    assert (endings, total[0]) == ([Reason.FINISHED], 2 * 3 * 32)
