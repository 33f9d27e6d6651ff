from ricci._core.launch.explanation import Explanation
from ricci._core.launch.launcher import Launcher

def explain(launcher: Launcher, args: tuple[object, ...]) -> Explanation: ...
