from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, final

from typing_extensions import Self

from ricci._core.launch.convention import Convention
from ricci._core.launch.explanation import Explanation
from ricci._core.launch.library import Function
from ricci._core.launch.packing import Layout

_Dims: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

class KernelBase:
    def __new__(
        cls,
        name: str,
        params: tuple[Any, ...],
        layout: Layout,
        required_block: tuple[int, int, int] | None,
        max_threads: int | None,
        convention: Convention | None = None,
    ) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def params(self) -> tuple[Any, ...]: ...
    def __getitem__(self, shape: _Dims | tuple[_Dims] | tuple[_Dims, _Dims], /) -> Launcher: ...
    def over(
        self,
        n: _Dims,
        block: _Dims | None = None,
        *,
        shared: SupportsIndex = 0,
        stream: object = None,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        pdl: bool = False,
        replay: bool = False,
    ) -> Launcher: ...
    def configure(
        self,
        grid: _Dims,
        block: _Dims | None = None,
        *,
        shared: SupportsIndex = 0,
        stream: object = None,
        cluster: _Dims | None = None,
        cooperative: bool = False,
        pdl: bool = False,
        replay: bool = False,
    ) -> Launcher: ...
    def occupancy(self, block: _Dims | None, shared: SupportsIndex = 0) -> int: ...
    def _keep_out_of_graphs(self, reason: str) -> None: ...
    def _function(self) -> Function: ...
    def _unload(self) -> None: ...
    def __copy__(self) -> Self: ...
    def __deepcopy__(self, memo: object) -> Self: ...

@final
class Launcher:
    @property
    def kernel(self) -> KernelBase: ...
    @property
    def grid(self) -> tuple[int, int, int]: ...
    @property
    def block(self) -> tuple[int, int, int]: ...
    def __call__(self, /, *args: object, **keywords: object) -> None: ...
    def explain(self, /, *args: object, **keywords: object) -> Explanation: ...
    def repeat(self, count: SupportsIndex, /, *args: object, **keywords: object) -> None: ...
    def __copy__(self) -> Self: ...
    def __deepcopy__(self, memo: object) -> Self: ...
