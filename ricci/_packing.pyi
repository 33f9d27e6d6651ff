from collections.abc import Sequence
from typing import Any, final

@final
class Layout:
    def __new__(cls, params: Sequence[Any], labels: Sequence[str], offsets: Sequence[int], nbytes: int) -> Layout: ...

@final
class Struct:
    def __new__(cls, layout: Layout, values: tuple[object, ...], alignment: int, signature: str) -> Struct: ...
    def __bytes__(self) -> bytes: ...
