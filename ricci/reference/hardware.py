"""The GPUs that the reference device presents, with their limits, so that launch shapes carry over."""

from __future__ import annotations

from typing import NamedTuple

from ricci.reference.engine.enums import RESERVED_SHARED_BYTES

SHARED_PER_BLOCK = 48 << 10
REGISTERS_PER_SM = 64 << 10
LOCAL_BYTES = 512 << 10
PARAMETER_BYTES = 32764


class Model(NamedTuple):
    capability: tuple[int, int]
    sm_count: int
    warps_per_sm: int
    max_blocks_per_sm: int
    shared_per_sm: int
    l2_bytes: int

    @property
    def reserved_shared(self) -> int:
        return RESERVED_SHARED_BYTES if self.capability >= (8, 0) else 0

    def blocks_per_sm(self, threads: int, shared: int) -> int:
        """Registers are left out: only NVIDIA's compiler knows how many a kernel takes."""
        step = 128 if self.reserved_shared else 256  # in which shared memory is given out
        by_shared = self.shared_per_sm // max(-(-shared // step) * step + self.reserved_shared, 1)
        return min(self.max_blocks_per_sm, self.warps_per_sm // -(-threads // 32), by_shared)

    def attributes(self) -> dict[str, int]:
        """A device attribute that is not listed here reads as 0."""
        return {
            "max_threads_per_block": 1024,
            "max_block_dim_x": 1024,
            "max_block_dim_y": 1024,
            "max_block_dim_z": 64,
            "max_grid_dim_x": 2**31 - 1,
            "max_grid_dim_y": 65535,
            "max_grid_dim_z": 65535,
            "max_shared_memory_per_block": SHARED_PER_BLOCK,
            "max_shared_memory_per_block_optin": self.shared_per_sm - self.reserved_shared,
            "max_shared_memory_per_multiprocessor": self.shared_per_sm,
            "reserved_shared_memory_per_block": self.reserved_shared,
            "total_constant_memory": 64 << 10,
            "warp_size": 32,
            "max_pitch": 2**31 - 1,
            "max_registers_per_block": REGISTERS_PER_SM,
            "max_registers_per_multiprocessor": REGISTERS_PER_SM,
            "clock_rate": 1_000_000,  # kHz: %clock counts nanoseconds
            "multiprocessor_count": self.sm_count,
            "max_threads_per_multiprocessor": 32 * self.warps_per_sm,
            "max_blocks_per_multiprocessor": self.max_blocks_per_sm,
            "l2_cache_size": self.l2_bytes,
            "compute_capability_major": self.capability[0],
            "compute_capability_minor": self.capability[1],
            "integrated": 1,
            "can_map_host_memory": 1,
            "unified_addressing": 1,
            "stream_priorities_supported": 1,
            "cooperative_launch": 1,
            "cluster_launch": int(self.capability >= (9, 0)),
            "tensor_map_access_supported": int(self.capability >= (9, 0)),
            "memory_pools_supported": 1,
        }


H100 = Model((9, 0), 132, 64, 32, 228 << 10, 50 << 20)
MODELS = {
    "sm_90": H100,
    "sm_75": Model((7, 5), 40, 32, 16, 64 << 10, 4 << 20),  # T4
    "sm_80": Model((8, 0), 108, 64, 32, 164 << 10, 40 << 20),  # A100
    "sm_86": Model((8, 6), 82, 48, 16, 100 << 10, 6 << 20),  # RTX 3090
    "sm_89": Model((8, 9), 128, 48, 24, 100 << 10, 72 << 20),  # RTX 4090
    "sm_120": Model((12, 0), 170, 48, 24, 100 << 10, 96 << 20),  # RTX 5090
}

# Of the device that "cpu" names.
CAPABILITY, SM_COUNT, SHARED_PER_SM, ATTRIBUTES = H100.capability, H100.sm_count, H100.shared_per_sm, H100.attributes()
