"""The decision for one batch: diagnose, propose, judge, guard and choose. Every function here is pure."""
