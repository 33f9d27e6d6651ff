"""The reference driver, as the compiled core sees it.

It is compiled so that no signal handler can run between a failure and its report, or while loans are put back.
"""

import itertools

from ricci._driver import Driver
from ricci.errors import ArgumentError, CudaError
from ricci.reference import hardware
from ricci.reference.driver import code_calls
from ricci.reference.driver import handles
from ricci.reference.driver import rehearsal
from ricci.reference.engine import allocations
from ricci.reference.run import launch
from ricci.reference.state.launch import LentArray


class Loans(itertools.cycle):
    """Each launch takes the next of its `turns`. A copy or a fill may use the arrays of any."""


class ReferenceDriver(Driver):
    def error(self, code, doing, remedy=None):
        failure = handles.take_failure(code)
        if failure is not None and not isinstance(failure, CudaError):
            raise failure  # such as KeyboardInterrupt
        return failure or super().error(code, doing, remedy)

    def lend(self, *launches):
        """Makes arrays valid memory for this thread's next launches, in turn. Each has a `LentArray`'s fields."""
        turns = [[LentArray(*each) for each in arrays] for arrays in launches]
        loans = Loans(turns)
        loans.turns, self.loans = turns, loans

    def rehearse(self, device, launches, reader):
        rehearsal.rehearse(device, launches, reader)

    def note_export(self, address):
        """Another library or the user may now write the allocation at this address, without telling the driver."""
        allocations.stop_tracking(address)

    @property
    def loans(self):
        """A caller of `lend` puts these back afterwards, since it may have interrupted another launch."""
        return launch.lent.turns

    @loans.setter
    def loans(self, turns):
        launch.lent.turns = turns


def open_driver(target="sm_90"):
    if target not in hardware.MODELS:
        names = ", ".join(f"cpu:{each}" for each in hardware.MODELS)
        raise ArgumentError(f"The reference device does not play {target[:40]!r}. Use one of {names}.")
    driver = ReferenceDriver(code_calls.entry_points_of(target), "the reference driver")
    driver.is_synchronous = driver.uses_host_memory = driver.wants_extents = True
    driver.runs_machine_code = False
    return driver
