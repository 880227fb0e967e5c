"""Outcomes that trickle in, are implied by silence, or never come."""
