"""The interpreter, in C. Start reading at machine.h."""
