"""Ablation studies (`megabpdec ablate`): several *arms*, each a pretraining config, are trained and scored alike.

`spec.py` reads the study's YAML file, `plan.py` checks it and decides which runs it needs, `job.py` runs them,
`scoring.py` scores each exported encoder, and `results.py` compares the arms. `study_dir.py` describes the output.
`megabpdec compare` runs a study that has no arms, but only *fixed models*, which are scored as they are.
"""
