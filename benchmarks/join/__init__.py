"""The join of outcomes to scored rows, against a bare DuckDB join of the same files."""
