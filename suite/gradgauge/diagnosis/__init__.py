"""Finding a fault, and telling where it lies."""
