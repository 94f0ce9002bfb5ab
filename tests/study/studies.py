"""A toy study's files, and a study's folder with made-up scores."""

import json
import random

import yaml

from megabpdec.scoring.stored import SCORES_FORMAT
from megabpdec.study.study_dir import PLAN_FILE, PLAN_FORMAT, StudyPlan
from tests.jobs import TOY

ARMS = {"mlm": {"decoder.layers": 0, "objective.hide": "none"}, "bpdec": {"decoder.layers": 1}}


def write_study(folder, dataset, **changes):
    """The study's file, beside a `classify` task that is solved by finding one word."""
    draw, task = random.Random(0), folder / "classify"
    task.mkdir(parents=True, exist_ok=True)
    for split, size in (("train", 48), ("dev", 37)):
        labels = draw.choices(["class", "name"], k=size)
        rows = [
            {"text": " ".join([*draw.choices(["the", "of", "is"], k=4), label]), "label": label} for label in labels
        ]
        (task / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {
        "base": "tiny",
        "settings": TOY | {"data.train": str(dataset), "model.layers": 1, "train.steps": 6},
        "arms": ARMS,
        "seeds": [2],
        "equal": "tokens",
        "tasks": {"classify": {"train.epochs": 1, "train.global_batch": 8, "optimizer.lr": 1e-3}},
        "probe": {"rows": 16, "valid_rows": 8, "epochs": 1},
    }
    (folder / "toy.yaml").write_text(yaml.safe_dump(study | changes, sort_keys=False))
    return folder / "toy.yaml"


def made_up_study(folder, scores):
    """`scores` holds each arm's SST-2 score by seed, of seeds 1 to 3. Its probe loss is a tenth of that."""
    variants = [
        {"arm": arm, "steps": 5, "most_tokens": 640, "flops_per_token": 1e6, "budgets": ["tokens"]} for arm in scores
    ]
    plan = StudyPlan(
        name="made-up",
        seeds=[1, 2, 3],
        variants=variants,
        tasks={"sst2": {"data": "glue", "overrides": []}},
        probe={"data": {}, "settings": {}},
        recipes={"sst2": "a", "probe": "b"},
    )
    PLAN_FORMAT.write(folder / PLAN_FILE, plan.model_dump(mode="json"))
    for run in plan.runs(folder):
        if (score := scores[run.variant.arm].get(run.seed)) is not None:
            SCORES_FORMAT.write(run.score_file("sst2"), {"score": score})
            SCORES_FORMAT.write(run.score_file("probe"), {"loss_hidden": score / 10})
    return folder
