"""PyTorch's "cuda" generators, on the CPU. Import this only once PyTorch is loaded."""

from __future__ import annotations

import copy
import struct
from typing import Any

from ricci._base.lazy import imported
from ricci.interop.emulated_tensors import CUDA, GPU, HOST, place_named

torch: Any = imported("torch")
HostGenerator = torch.Generator

_STATE = struct.Struct("QQ")  # the seed and the offset


class CudaGenerator(HostGenerator):  # type: ignore[misc, valid-type]
    """PyTorch's operators draw from `host`. Kernels with their own Philox read the seed, and advance the offset."""

    device = GPU

    def __init__(self) -> None:
        self.host, self._offset = HostGenerator(), 0

    def manual_seed(self, seed: int) -> CudaGenerator:
        self.host.manual_seed(int(seed))
        self._offset = 0
        return self

    def seed(self) -> int:
        return self.manual_seed(self.host.seed()).initial_seed()

    def initial_seed(self) -> int:
        return int(self.host.initial_seed())

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> CudaGenerator:
        self._offset = offset
        return self

    def get_state(self) -> Any:
        """Libraries read these 16 bytes, so the host's state goes beside them."""
        state = torch.frombuffer(bytearray(_STATE.pack(self.initial_seed(), self._offset)), dtype=torch.uint8)
        state._ricci_host_state = self.host.get_state()
        return state

    def set_state(self, new_state: Any) -> CudaGenerator:
        seed, self._offset = _STATE.unpack(bytes(new_state.tolist()))
        if hasattr(new_state, "_ricci_host_state"):
            self.host.set_state(new_state._ricci_host_state)
        if seed != self.initial_seed():
            self.host.manual_seed(seed)
        return self

    def clone_state(self) -> CudaGenerator:
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGenerator, (), vars(self)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.host, self._offset = fields["host"].clone_state(), fields["_offset"]


class _AnyGenerator(type(HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):  # type: ignore[misc, valid-type]
    """Stands for `torch.Generator`."""

    def __new__(cls, device: object = HOST) -> Any:
        return CudaGenerator() if place_named(device) == CUDA else HostGenerator(device)


def cuda_functions() -> dict[str, object]:
    """Those of `torch.cuda`. One default generator serves both devices."""
    default = CudaGenerator()
    default.host = torch.default_generator

    def manual_seed(seed: int) -> None:
        default.manual_seed(seed)

    def get_rng_state(device: object = None) -> Any:
        """Programs copy and save it, so it has the host's state inside."""
        return torch.cat([default.get_state(), default.host.get_state()])

    def set_rng_state(new_state: Any, device: object = None) -> None:
        default.set_state(new_state[: _STATE.size])
        default.host.set_state(new_state[_STATE.size :].clone())

    return {
        "default_generators": (default,),
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "initial_seed": default.initial_seed,
        "get_rng_state": get_rng_state,
        "set_rng_state": set_rng_state,
        "get_rng_state_all": lambda: [get_rng_state()],
        "set_rng_state_all": lambda new_states: set_rng_state(new_states[0]),
    }
