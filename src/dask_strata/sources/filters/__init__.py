"""`filters=`: which rows are kept, and which files and row groups need not be read."""
