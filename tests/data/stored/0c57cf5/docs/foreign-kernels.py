import ctypes
from ricci.runtime.cuda import Driver

context = Driver().context(0)
saxpy = context.load_ptx(open("examples/saxpy.ptx").read()).function("saxpy")
host, x = (ctypes.c_float * 4)(1, 2, 3, 4), context.alloc(16)
context.to_device(x, ctypes.addressof(host), 16)
context.launch(saxpy, (1, 1, 1), (4, 1, 1), [ctypes.c_float(2), x, x, ctypes.c_int(4)])
context.to_host(ctypes.addressof(host), x, 16)
context.free(x)
