"""What exists while a kernel runs: its memory, its heap and its output."""
