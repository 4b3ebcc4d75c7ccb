"""The one place that knows the formats of earlier releases. Each upgrade takes and returns plain values.

`octfl.storage.versions` lists the upgrades of each kind of file, and readers apply them in memory.
"""
