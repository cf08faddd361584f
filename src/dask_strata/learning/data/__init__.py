"""From partitions to batches: surveying, encoding, dealing and spooling rows."""
