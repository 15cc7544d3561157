"""The modules of neural-tangents, filled with what ntkbatch has."""
