"""Robust image classification: CAP, the stages before it, data and metrics."""
