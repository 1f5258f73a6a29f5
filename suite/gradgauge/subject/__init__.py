"""Independent copies of a case, and what one call to a copy shows."""
