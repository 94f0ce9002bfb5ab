"""Timing this machine beside the peers, and checking that it computes the right thing."""
