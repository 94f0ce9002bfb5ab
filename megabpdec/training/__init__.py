"""The pretraining job. Start reading at `trainer.py`, which has the training loop and one whole training step."""
