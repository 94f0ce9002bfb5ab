"""Sizing a job before it is queued: the layouts that fit, and estimates of their speed."""
