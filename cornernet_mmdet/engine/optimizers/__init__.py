"""Muon and the optimizer wrapper."""
