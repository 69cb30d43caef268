"""The cache of executables: in memory, on disk, and the reasons for its misses."""
