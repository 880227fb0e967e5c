"""Sources read as streams of batches."""
