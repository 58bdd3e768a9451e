"""Plumbing that any module may use. Private."""
