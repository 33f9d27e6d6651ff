from ricci.templates._binding import Binder

GOLDEN: int

class AdamBinder(Binder): ...
