"""The report: stored runs become sections of tables and charts, then HTML, Markdown and CSV.

`runs` reads the storage and `scores` groups what may be compared. `command` joins the sections into
a `Document`, and `formats` writes it.
"""
