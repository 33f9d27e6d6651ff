import enum
from array import array
from collections.abc import Sequence
from typing import final

class Reason(enum.IntEnum):
    FINISHED = 0
    PAUSED = 1
    REQUESTED = 2
    OUT_OF_BOUNDS = 3
    MISALIGNED = 4
    READ_ONLY = 5
    DEADLOCK = 6
    BAD_BARRIER = 7
    NOT_A_MEMBER = 8
    BAD_JUMP = 9
    NO_MEMORY = 10
    PARTIAL_WARP = 11
    MISUSE = 12
    STUCK_ON_MBARRIER = 13
    LIVELOCK = 14

OPERATIONS: dict[str, int]

@final
class Code:
    def __new__(cls, words: array[int], register_count: int, constant_count: int) -> Code: ...

@final
class Machine:
    def __new__(
        cls,
        code: Code,
        entry: int,
        constants: array[int],
        *,
        grid: Sequence[int],
        block: Sequence[int],
        cluster: Sequence[int],
        local_bytes: int,
        shared_bytes: int,
        cooperative: bool,
        max_resident: int,
    ) -> Machine: ...
    def close(self) -> None: ...
    def set_table(self, which: int, regions: bytes) -> None: ...
    def set_allocated(self, tree: int) -> None: ...
    def resume(self) -> Reason: ...
    @property
    def op_index(self) -> int: ...
    @property
    def block_index(self) -> tuple[int, int, int]: ...
    @property
    def threads(self) -> list[int]: ...
    @property
    def access(self) -> tuple[int, int, int, int, bool]: ...
    @property
    def message(self) -> str: ...
    @property
    def missing(self) -> tuple[int, int]: ...
    def value(self, thread: int, index: int) -> int: ...
    def set_value(self, thread: int, index: int, value: int) -> None: ...
    def read(self, thread: int, address: int, nbytes: int) -> bytes | None: ...
    def waits(self) -> dict[int, int]: ...
