from typing import final

from ricci._core.launch.library import Function

@final
class BorrowedHandle:
    def __new__(cls, function: Function) -> BorrowedHandle: ...

def clear_cache() -> None: ...
