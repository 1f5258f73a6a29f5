"""Reproducers: a cell as a small script that stands alone.

`capture` turns a probe's calls into a `Draft`, `script` writes a spec as Python, and `shrink` keeps
each smaller spec whose script still shows the fault. `reproduce` puts them in order.
"""
