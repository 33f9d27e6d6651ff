"""Records the launches that a Python function makes, so that C can repeat them on other memory."""
