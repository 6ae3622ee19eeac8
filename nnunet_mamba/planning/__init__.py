"""Fits patch and batch to a network and a memory budget; preprocesses for the papers' protocols."""
