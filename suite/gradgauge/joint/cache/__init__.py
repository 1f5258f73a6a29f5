"""The traces of one function: which of them a call uses, when to make another, and when to run in eager."""
