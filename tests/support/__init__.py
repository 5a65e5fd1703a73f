"""Synthetic data and helper functions that several test modules share."""
