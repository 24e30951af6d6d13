"""Building, running and publishing pipelines."""
