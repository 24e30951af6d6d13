"""Requests from Python values, and Python values from replies."""
