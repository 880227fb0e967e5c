"""The class mix by region, product or channel. docs/segments.md has the equations."""
