import json
import re
import statistics

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.job import evaluate, finetune
from megabpdec.finetune.labels import training_labels
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.results import FinetuneResult, Trial
from megabpdec.finetune.settings import load_settings
from megabpdec.finetune.tasks import TASKS, read_splits
from megabpdec.finetune.tasks.split_files import find_files
from megabpdec.finetune.trainer import MAX_CPU_PADDING, micro_batches, shuffled_batches
from tests.jobs import command

CLASSES = {
    "classify": "ForSequenceClassification",
    "multilabel": "ForSequenceClassification",
    "regress": "ForSequenceClassification",
    "ner": "ForTokenClassification",
    "squad2": "ForQuestionAnswering",
}
EXACT = ["model.dropout=0", "train.precision=fp32"]


def prepared(task_name, model, data, overrides):
    task, settings, source = TASKS[task_name], load_settings(overrides, {}), Backbone(model, model)
    examples = read_splits(task, find_files(task, data, ["train"]), settings.data)["train"]
    head = task.head(training_labels(task, examples), settings)
    samples = list(head.samples(examples, source.input_builder(settings.data, 24)))
    return samples, lambda: source.load_for_training(head, head.output_labels, 1, DistContext())


def hf_loss(task, model, samples):
    """The mean of the losses that `transformers` gives each sample alone, with no padding."""
    losses, weights = [], []
    for sample in samples:
        ids, types, target = (
            torch.tensor(array)[None] for array in (sample.inputs.ids, sample.inputs.token_types, sample.target)
        )
        labels = (
            {"start_positions": target[:, 0], "end_positions": target[:, 1]} if task == "squad2" else {"labels": target}
        )
        weights.append((target >= 0).sum() if task == "ner" else 1)
        losses.append(weights[-1] * model(ids.long(), token_type_ids=types.long(), **labels).loss.nan_to_num())
    return sum(losses) / sum(weights)


@pytest.mark.parametrize("task", CLASSES)
def test_training_is_that_of_a_plain_loop_over_the_hf_loss(backbone, toy_data, task):
    options = ["train.steps=4", "train.global_batch=7", "train.micro_batch=3", "optimizer.warmup=2"]
    options += ["optimizer.clip=0.05", "optimizer.weight_decay=0.5", "optimizer.eps=1e-4"]
    samples, new_trainer = prepared(task, backbone, toy_data(task), EXACT + options)
    ours, theirs = new_trainer(), new_trainer().model.train()
    [(_, loss)] = ours.train(samples, 0.01, seed=5)

    spared = [weight for name, weight in theirs.named_parameters() if "bias" in name or "LayerNorm" in name]
    decayed = [weight for weight in theirs.parameters() if all(weight is not other for other in spared)]
    optimizer = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.5}, {"params": spared}], eps=1e-4, weight_decay=0
    )
    losses = []
    for lr, chosen in zip([0.005, 0.01, 0.01, 0.005], shuffled_batches(len(samples), 7, seed=5), strict=False):
        optimizer.zero_grad()
        losses.append(hf_loss(task, theirs, [samples[index] for index in chosen]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.05)
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = lr
        optimizer.step()
    assert loss == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), theirs.state_dict(), rtol=0, atol=2e-5)


def test_the_log_names_the_precision_that_is_used(backbone, toy_data, tmp_path, caplog):
    data, output = toy_data("classify"), tmp_path / "model"
    with caplog.at_level("INFO", "megabpdec"):
        finetune("classify", backbone, data, output, ["train.steps=1", "train.precision=bf16"])
        evaluate("classify", str(output), data, None)
    assert [message for message in caplog.messages if "attention" in message] == [
        "On cpu, with sdpa attention: training in bf16 with fused AdamW, scoring in bf16.",
        "On cpu, with sdpa attention: scoring in fp32.",
    ]


def test_an_epoch_takes_every_sample_once_and_micro_batches_have_little_padding(backbone, toy_data):
    steps = shuffled_batches(10, 4, seed=1)
    first, second = ([sample for _ in range(3) for sample in next(steps)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second

    samples, _ = prepared("classify", backbone, toy_data("classify"), [])
    groups = micro_batches(
        [len(sample.inputs.ids) for sample in samples], range(len(samples)), 100, torch.device("cpu")
    )
    assert sorted(index for group in groups for index in group) == list(range(len(samples)))
    for lengths in ([len(samples[index].inputs.ids) for index in group] for group in groups):
        assert max(lengths) * len(lengths) - sum(lengths) <= MAX_CPU_PADDING


@pytest.mark.parametrize(("lengths", "sizes"), [([512] * 33, [32, 1]), ([9] * 28 + [8192] * 3, [2, 2, 27])])
def test_long_texts_go_in_smaller_micro_batches_on_a_gpu(lengths, sizes):
    assert list(map(len, micro_batches(lengths, range(len(lengths)), 32, torch.device("cuda")))) == sizes


@pytest.mark.parametrize("task", CLASSES)
def test_a_task_is_learnt_and_saved_as_an_hf_model(backbone, toy_data, tmp_path, task):
    data, output = toy_data(task), tmp_path / "model"
    epochs = {"classify": 4, "multilabel": 12, "regress": 4, "ner": 2, "squad2": 3}[task]
    options = ["optimizer.lr=1e-2", f"train.epochs={epochs}", "train.global_batch=16", "data.seq_len=20"]
    result = finetune(task, backbone, data, output, EXACT + options)
    assert result.score > 90

    _, loading = getattr(transformers, f"AutoModel{CLASSES[task]}").from_pretrained(output, output_loading_info=True)
    assert not any(loading.values())
    again = evaluate(task, str(output), data, tmp_path / "again")
    assert again == pytest.approx(result.scores | {"score": result.score, **result.counts}, abs=1e-3)
    assert result.counts["examples"] == 41
    written, rewritten = (
        {path.name: path.read_text() for path in folder.iterdir()}
        for folder in (tmp_path / "model.predictions", tmp_path / "again")
    )
    assert written.keys() == rewritten.keys() and {name.split(".")[0] for name in written} == {"dev", "test"}
    assert all(written[name] == rewritten[name] for name in written if task != "regress" and "odds" not in name)
    if task == "classify":
        texts = [json.loads(line)["text"] for line in (data / "test.jsonl").read_text().splitlines()]
        piped = [found["label"] for found in transformers.pipeline("text-classification", str(output))(texts)]
        assert written["test.tsv"].splitlines() == ["index\tprediction", *(f"{n}\t{x}" for n, x in enumerate(piped))]


def test_a_grid_keeps_the_best_seed_of_the_best_rate(backbone, toy_data, tmp_path):
    data, short = toy_data("regress"), ["train.steps=7", "train.global_batch=16", "train.precision=fp32"]
    result = finetune("regress", backbone, data, tmp_path, [*short, "optimizer.lr=0,1e-2,1e-6", "run.seed=1,2,3"])
    pearsons = [trial.scores["pearson"] for trial in result.trials if trial.lr == 0.01]
    assert result.best_lr == 0.01 and len(result.trials) == 9 and len(set(pearsons)) == 3
    assert (result.scores["pearson"], result.spread["pearson"]) == (
        statistics.fmean(pearsons),
        statistics.stdev(pearsons),
    )
    best = max(trial.score for trial in result.trials_at(0.01))
    assert evaluate("regress", str(tmp_path), data, None)["score"] == pytest.approx(best, abs=1e-3)
    alone = finetune("regress", backbone, data, None, [*short, "optimizer.lr=1e-2", "run.seed=2"])
    assert alone.trials[0] in result.trials and alone.spread == {}


def test_the_best_epoch_is_scored_and_saved(backbone, toy_data, tmp_path, caplog):
    """The dev labels contradict the training labels, so the model gets worse as it learns."""
    data = toy_data("regress")
    rows = [json.loads(line) for line in (data / "dev.jsonl").read_text().splitlines()]
    (data / "dev.jsonl").write_text("\n".join(json.dumps(row | {"label": 9 - row["label"]}) for row in rows))
    options = [*EXACT, "optimizer.lr=3e-3", "train.epochs=3"]
    with caplog.at_level("INFO"):
        best = finetune("regress", backbone, data, tmp_path / "best", options)
    by_epoch = [float(found) for found in re.findall(r"on 41 dev examples, pearson (\S+),", caplog.text)]
    last = finetune("regress", backbone, data, None, [*options, "train.keep_epoch=last"])
    assert (best.best_trial.epoch, last.best_trial.epoch) == (1, 3) and by_epoch[0] > by_epoch[2] + 1
    assert [best.scores["pearson"], last.scores["pearson"]] == pytest.approx(by_epoch[::2], abs=0.01)
    assert evaluate("regress", str(tmp_path / "best"), data, None)["score"] == pytest.approx(best.score, abs=1e-3)


def test_a_rate_is_judged_by_its_mean_and_not_by_its_luckiest_seed():
    trials = [Trial(lr, seed, score, {}) for lr, seed, score in [(1, 1, 90), (1, 2, 10), (2, 1, 60), (2, 2, 70)]]
    assert FinetuneResult("rte", "model", trials).best_trial == trials[3]


def test_two_ranks_train_and_score_as_one_does(backbone, toy_data, tmp_path):
    """The last step of an epoch has one sample, so a rank has nothing to do in it."""
    data = toy_data("multilabel")
    options = [*EXACT, "data.train_rows=15", "train.global_batch=7", "optimizer.lr=1e-2", "optimizer.eps=1e-4"]
    alone = finetune("multilabel", backbone, data, tmp_path / "one", options)
    arguments = ["multilabel", "--model", backbone, "--data", data, "--output", tmp_path / "two", *options, "--json"]
    assert command("finetune", *arguments, ranks=2).json() == alone.as_json()
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=2e-5)


def test_two_ranks_report_a_taken_output_once(backbone, toy_data, tmp_path):
    (tmp_path / "notes").touch()
    arguments = ["multilabel", "--model", backbone, "--data", toy_data("multilabel"), "--output", tmp_path]
    assert "already exists" in command("finetune", *arguments, ranks=2).error()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(backbone, toy_data, precision):
    losses = []
    for name in ("fp32", precision):
        samples, new_trainer = prepared(
            "ner", backbone, toy_data("ner"), [*EXACT, f"train.precision={name}", "train.steps=4"]
        )
        losses += [loss for _, loss in new_trainer().train(samples, 0.01, seed=1)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_head_is_kept_only_for_the_same_labels(small_model, toy_data):
    for names, is_kept in ((["class", "name", "object"], True), (["name", "class", "object"], False)):
        model = small_model("ForSequenceClassification", id2label=dict(enumerate(names)))
        _, new_trainer = prepared("classify", model, toy_data("classify"), [])
        had = load_file(f"{model}/model.safetensors")["classifier.weight"]
        assert torch.equal(new_trainer().model.classifier.weight, had) == is_kept


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [
        ("clasify", "run.seed=1", "Did you mean classify"),
        ("classify", "lr=1e-5", "Did you mean optimizer.lr"),
        ("classify", "run.seed=1,1", "run.seed lists a value twice"),
        ("classify", "train.epochs=0", "train.epochs can't be '0'"),
        ("classify", "data.seq_len=25", "reads at most 24 tokens"),
        ("classify", "data.encoding=klingon", "data.encoding=klingon is unknown"),
        ("classify", "data.label=text", "dev.jsonl line 1: the label .* is not among"),
        ("classify", "optimizer.lr=1 optimizer.weight_decay=1e3", "The loss is nan at step .* Lower optimizer.lr"),
        ("classify", "optimizer.lr=3e5", "optimizer.lr can't be '3e5'"),
        ("classify", "optimizer.warmup=1e9", "optimizer.warmup is 1,000,000,000 steps, .* only 21"),
        *(
            ("classify", f"{key}=1000000000", f"{key} can't be '1000000000'")
            for key in ("train.epochs", "train.steps", "train.micro_batch", "data.stride", "optimizer.weight_decay")
        ),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(backbone, toy_data, tmp_path, task, setting, message):
    with pytest.raises(UserError, match=message):
        finetune(task, backbone, toy_data("classify"), tmp_path / "model", setting.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("yes Yes no", r"'Yes' \(.*line 3\) and 'yes' \(.*line 2\) differ only in case.*similar_labels"),
        ("no no.", "a full stop"),
        ("yes yes", "1 of them"),
    ],
)
def test_doubtful_training_labels_are_refused(backbone, tmp_path, labels, message):
    for name in ("train.csv", "dev.csv"):
        (tmp_path / name).write_text("text,label\n" + "".join(f"the,{label}\n" for label in labels.split()))
    with pytest.raises(UserError, match=message):
        finetune("classify", backbone, tmp_path, None)
