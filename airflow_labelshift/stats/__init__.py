"""Estimators, intervals and tests on arrays."""
