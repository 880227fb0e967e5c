"""Moving a model's class odds by importance weights."""
