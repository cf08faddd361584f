"""What speaks Arrow: tables and streams in memory, and pyarrow datasets of files."""
