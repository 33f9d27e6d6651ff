"""Arrays: Ricci's own, other libraries', and the ordering of work on them."""
