from collections.abc import Callable

from ricci._core.launch.packing import Layout, Struct

def pack(signature: str, *values: object) -> Struct: ...
def set_planner(
    function: Callable[[str, tuple[object, ...]], tuple[Layout, int, tuple[object, ...], bool]],
) -> None: ...
