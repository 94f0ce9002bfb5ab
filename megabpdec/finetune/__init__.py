"""Fine-tuning an encoder on a labelled task, and scoring it. Start reading at `job.py`."""
