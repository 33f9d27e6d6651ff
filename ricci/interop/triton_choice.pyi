from typing import final

from ricci.interop.triton_stage import Stage

def count_launches() -> int: ...

@final
class JitStage(Stage): ...

@final
class Choice: ...
