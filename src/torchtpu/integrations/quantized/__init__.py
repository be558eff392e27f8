"""Bridges that keep quantized weights packed on the device."""
