"""Hosts, chips and their emulation."""
