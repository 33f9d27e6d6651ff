"""The reference device: a second driver, which runs PTX on the CPU and checks every access."""

__all__: list[str] = []
