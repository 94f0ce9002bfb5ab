"""Objectives turn rows of tokens into the one batch description."""
