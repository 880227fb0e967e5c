"""Segments, on real scores with simulated shifts and on real streams."""
