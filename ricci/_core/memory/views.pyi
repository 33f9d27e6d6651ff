from typing import Any, final

@final
class Strided:
    @property
    def array(self) -> Any: ...

def strided(array: object) -> Strided: ...
