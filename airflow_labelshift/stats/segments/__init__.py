"""The class mix by region, product or channel."""
