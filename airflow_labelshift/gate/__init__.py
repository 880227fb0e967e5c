"""The decision, and what it remembers."""
