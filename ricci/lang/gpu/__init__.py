"""The back end that compiles a program to PTX, and runs it as one graph."""
