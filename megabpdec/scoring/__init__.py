"""Scoring any encoder on any task: what `evaluate`, `compare`, `ablate` and a run's scorer have in common.

`evaluations.py` has the tasks that need no training, and `tasks.py` plans and scores a list of tasks of either kind.
`intervals.py` says which differences are noise. `scorer.py` scores a run's checkpoints, `launcher.py` starts it from
`train`, and `stored.py` describes the files that they share.
"""
