"""Results, shown to people and to other programs."""
