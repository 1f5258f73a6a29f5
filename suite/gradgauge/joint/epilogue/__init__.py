"""What a call does after its graph has run, as an ordered list of actions."""
