"""`ricci.tune`: picks the fastest of a function's candidates, once they are known to agree."""
