"""Delta tables: the live files that the log names, read as the table declares them."""
