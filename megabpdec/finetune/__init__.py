"""Fine-tuning an encoder on a downstream task (GLUE, SQuAD, NER or the user's table), and evaluating the result.

Start at `job.py`. `tasks/` says what differs between tasks, `trainer.py` has the training loop, and `trials.py`
chooses among epochs, seeds and rates. Here an *example* is one labelled item of a task's file, and a *sample* is one
input to the model. A long example gives several.
"""
