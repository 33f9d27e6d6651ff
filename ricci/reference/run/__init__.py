"""One launch on the engine, and the services that it asks of Python."""
