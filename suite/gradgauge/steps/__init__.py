"""The steps that a call is made of, and the interpreter that runs them."""
