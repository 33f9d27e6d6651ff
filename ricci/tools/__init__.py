"""What the `ricci` command runs."""
