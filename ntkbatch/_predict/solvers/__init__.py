"""The solvers of `fit`. Each is one file that implements `protocol.py`, listed in `table.py`."""
