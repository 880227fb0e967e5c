"""How often a promotion is wrong, and how often a good candidate is passed over."""
