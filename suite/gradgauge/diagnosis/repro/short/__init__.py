"""The short form of a reproducer: straight lines that end in `assert_close`.

It is made from the full script, by running that in eager one statement at a time and writing what each helper
did in torch's own words. A statement with no such words raises `NoShortForm`.
"""
