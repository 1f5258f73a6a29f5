"""Small cases on which some torch gets a gradient wrong, and `ok_` controls that only look wrong."""
