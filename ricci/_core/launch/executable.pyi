from typing import final

from ricci._core.launch.library import Function

@final
class Loan:
    def __new__(cls, function: Function) -> Loan: ...

def clear_cache() -> None: ...
