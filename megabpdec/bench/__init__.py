"""`megabpdec bench`: times this machine beside other implementations ("peers"), and checks that training is sound.

A suite is a function from a `Workload` to the rows of a table. Each implementation that a suite times is a "side".
This file imports nothing, so that `--help` stays quick.
"""

# Each suite's module in this package, and its function there.
SUITES = {
    "training": ("training", "bench_training"),
    "attention": ("kernels", "bench_attention"),
    "window": ("window", "bench_window"),
    "relative": ("relative", "bench_relative"),
    "pointwise": ("kernels", "bench_pointwise"),
    "masking": ("hf_baseline", "bench_masking"),
    "memory": ("training", "bench_memory"),
    "length": ("training", "bench_length"),
    "soundness": ("soundness", "check_soundness"),
    "resume": ("soundness", "check_resume"),
}
TRAINING_SIDES = ("ours", "bert", "transformers", "tuned", "sparse", "compiled")
