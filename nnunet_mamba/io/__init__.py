"""Checked reads and atomic writes."""
