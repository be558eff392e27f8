"""Bridges into other libraries' internals, one file for each library."""
