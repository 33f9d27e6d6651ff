"""Scripts that write what is in tests/data, and the tables that they share with the tests."""
