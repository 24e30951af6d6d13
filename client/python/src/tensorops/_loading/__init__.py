"""Maps and tables from files and frames."""
