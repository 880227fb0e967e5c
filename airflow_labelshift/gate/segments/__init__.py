"""A gate with segments: one decision for those that move together, and one for each that does not."""
