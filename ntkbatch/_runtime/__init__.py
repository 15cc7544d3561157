"""The machine that a call runs on: its devices, memory, processes and terminal."""
