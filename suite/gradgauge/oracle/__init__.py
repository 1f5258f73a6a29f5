"""References, and the judgement of a difference."""
