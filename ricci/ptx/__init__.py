"""Reading PTX, cubins and fatbins. Nothing here needs a driver."""

__all__: list[str] = []
