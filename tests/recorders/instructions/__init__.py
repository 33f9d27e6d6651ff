"""Runs every form of the scalar PTX instructions, and compares the bits with those an H100 gave."""
