"""Ablations: arms that are pretrained, exported and scored alike, over several seeds."""
