"""Devices, precision, compilation, thread pools, seeded noise, downloads and atomic file writes."""
