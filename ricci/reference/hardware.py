"""The GPU that the reference device presents: the limits of an H100, so that launch shapes carry over."""

from __future__ import annotations

from ricci.reference.engine.enums import RESERVED_SHARED_BYTES

CAPABILITY = (9, 0)
SM_COUNT = 132
WARPS_PER_SM = 64
BLOCKS_PER_SM = 32
SHARED_PER_BLOCK = 48 << 10
SHARED_PER_SM = 228 << 10
LOCAL_BYTES = 512 << 10
PARAMETER_BYTES = 32764

# A device attribute that is not listed here reads as 0.
ATTRIBUTES = {
    "max_threads_per_block": 1024,
    "max_block_dim_x": 1024,
    "max_block_dim_y": 1024,
    "max_block_dim_z": 64,
    "max_grid_dim_x": 2**31 - 1,
    "max_grid_dim_y": 65535,
    "max_grid_dim_z": 65535,
    "max_shared_memory_per_block": SHARED_PER_BLOCK,
    "max_shared_memory_per_block_optin": SHARED_PER_SM - RESERVED_SHARED_BYTES,
    "max_shared_memory_per_multiprocessor": SHARED_PER_SM,
    "reserved_shared_memory_per_block": RESERVED_SHARED_BYTES,
    "total_constant_memory": 64 << 10,
    "warp_size": 32,
    "max_pitch": 2**31 - 1,
    "max_registers_per_block": 64 << 10,
    "max_registers_per_multiprocessor": 64 << 10,
    "clock_rate": 1_000_000,  # kHz: %clock counts nanoseconds
    "multiprocessor_count": SM_COUNT,
    "max_threads_per_multiprocessor": 32 * WARPS_PER_SM,
    "max_blocks_per_multiprocessor": BLOCKS_PER_SM,
    "l2_cache_size": 50 << 20,
    "compute_capability_major": CAPABILITY[0],
    "compute_capability_minor": CAPABILITY[1],
    "integrated": 1,
    "can_map_host_memory": 1,
    "unified_addressing": 1,
    "stream_priorities_supported": 1,
    "cooperative_launch": 1,
    "cluster_launch": 1,
    "tensor_map_access_supported": 1,
    "memory_pools_supported": 1,
}


def blocks_per_sm(threads: int, shared: int) -> int:
    """Registers are left out: only NVIDIA's compiler knows how many a kernel takes."""
    return min(BLOCKS_PER_SM, WARPS_PER_SM // -(-threads // 32), SHARED_PER_SM // (shared + RESERVED_SHARED_BYTES))
