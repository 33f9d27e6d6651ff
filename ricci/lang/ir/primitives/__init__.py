"""One class for each primitive, with all its rules. `base.py` lists the rules, and gpu/lowering.py has the GPU's."""
