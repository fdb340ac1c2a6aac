"""Runs work on Ray: tasks, Ray Train and Ray Tune. This is the only folder that imports Ray.

`compute`, `connection` and `inspection` can be imported without Ray. The other modules are
imported after `connect()`, because Ray reads some settings when it is imported.
"""
