"""Where a running profile asks to hear of the reference device's launches."""

from __future__ import annotations

from collections.abc import Callable

from ricci.ptx.image import Dims
from ricci.reference.run.counting import Tally

# Takes the symbol, the start and end in nanoseconds, the grid, the block and the shared bytes.
notify: Callable[[bytes, int, int, Dims, Dims, int], None] | None = None
# While a profile counts: the tally of each kernel, by the id of its linked code.
tallies: dict[int, Tally] | None = None
