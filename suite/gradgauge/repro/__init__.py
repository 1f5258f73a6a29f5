"""Reproducers: a cell as a small script that stands alone.

`capture` turns a probe's calls into a `Draft`, `script` writes a draft as Python, and `shrink` keeps
each smaller draft whose script still shows the fault. `reproduce` puts them in order.
"""
