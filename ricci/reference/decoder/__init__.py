"""What the rules use to turn one function's instructions into the engine's operations."""
