"""`compare`, and fixed models in a study."""

import json
import shutil

import pytest
import transformers

from megabpdec.errors import UserError
from megabpdec.study import job
from megabpdec.study.results import result_lines
from megabpdec.study.scoring import score_run
from megabpdec.study.spec import load_comparison, load_study
from tests.jobs import command
from tests.study.studies import ARMS, write_study
from tests.task_files import random_encoder

LEARNS = "train.steps=60 optimizer.lr=1e-2 optimizer.clip=1 model.dropout=0 train.validate_every=0"


@pytest.fixture
def scored(monkeypatch):
    """Scores in this process, which spares a server its slow imports. Collects the names of what was scored."""
    names = []

    def run_here(study, *_):
        for run in study.unfinished:
            names.extend(f"{run.seed} {task}" for task in run.unscored if run.is_trained)
            if run.is_trained:
                score_run(study.folder, run.name)
        return []

    monkeypatch.setattr(job, "run_locally", run_here)
    return names


def compare(models, data, output, *overrides):
    spec = load_comparison(list(map(str, models)), ["seeds=1,2", *overrides])
    return job.ablate(spec, "compare", output, [data], None, False, None).results


def verdicts(results, row=1):
    [table] = results.tables
    return {each.name: table.rows[row].cells[each.name].difference.verdict(each.is_loss) for each in table.columns}


def test_a_model_equals_itself_and_beats_a_random_one(trainings, task_files, tmp_path, scored):
    trained, untrained = trainings.once(LEARNS).folder, trainings.once("train.steps=1 optimizer.lr=0").folder
    tasks = ["tasks=mlm,similarity,embed", "finetune.train.steps=2", "embed.optimizer.lr=1e-3"]
    results = compare([trained, trained, untrained], task_files, tmp_path, *tasks)
    assert set(verdicts(results).values()) == {"noise"} and verdicts(results, row=2)["mlm"] == "worse"
    assert scored == ["1 mlm", "1 similarity", "1 embed"] * 3 + ["2 embed"] * 3

    first, second, third = (row.arm for row in results.tables[0].rows)
    assert (first, second) == (f"{trained.name} at step 60", f"{trained.name} at step 60 (2)")
    text = "\n".join(result_lines(results))
    assert f"{second} against {first}: within noise on mlm, similarity, embed, average." in text
    assert f"{third} against {first}: worse on mlm" in text or "; worse on mlm" in text
    assert (
        "similarity: spearman on 60 examples." in text and "embed: ndcg_at_10 on 30 queries, among 30 documents" in text
    )

    command("report", tmp_path, "--output", tmp_path / "page.html").check()
    page = (tmp_path / "page.html").read_text()
    assert all(sentence in page for sentence in results.tables[0].findings) and str(trained.parent) not in page


def test_only_a_model_that_has_changed_is_scored_again(encoder, trainings, tokenizer, task_files, tmp_path, scored):
    run = trainings.run("run.stop_step=1", folder=tmp_path / "run").folder
    copy = shutil.copytree(encoder, tmp_path / "copy")

    def count(*more):
        scored.clear()
        results = compare([run, copy, *more], task_files, tmp_path / "out", "tasks=similarity")
        assert "alice" not in repr(results)
        return len(scored)

    assert (count(), count()) == (2, 0)
    trainings.run("run.stop_step=2", folder=run)
    assert count() == 1
    random_encoder(copy, tokenizer, num_hidden_layers=2)
    assert count() == 1
    assert count(random_encoder(tmp_path / "alice/copy", tokenizer, num_hidden_layers=3)) == 1


def test_a_study_scores_a_fixed_model_beside_its_arms(manual, encoder, trainings, task_files, tmp_path, scored):
    file = write_study(tmp_path, manual / "all", arms={"bpdec": ARMS["bpdec"]}, models=[encoder], tasks=["mlm"])
    trainings.run(
        "model.layers=1 train.steps=6 decoder.layers=1 run.seed=2", folder=tmp_path / "out/bpdec-6-steps/seed-2"
    )
    shutil.move(tmp_path / "out", tmp_path / "trained")
    job.ablate(load_study(str(file)), "toy", tmp_path / "out", [task_files], None, False, None)
    shutil.copytree(tmp_path / "trained", tmp_path / "out", dirs_exist_ok=True)
    results = job.ablate(load_study(str(file)), "toy", tmp_path / "out", [task_files], None, False, None).results
    tasks, probe = results.tables
    assert (len(tasks.rows), len(probe.rows), results.finished) == (2, 1, 2) and tasks.rows[1].cells["mlm"].difference
    with pytest.raises(UserError, match="holds a study of `ablate`"):
        compare([encoder, encoder], task_files, tmp_path / "out", "tasks=mlm")


def test_what_would_fail_later_is_refused_before_anything_is_written(encoder, tokenizer, task_files, tmp_path):
    bare = random_encoder(tmp_path / "bare", tokenizer, kind=transformers.AutoModel)
    for models, overrides, message in [
        ([encoder], ["tasks=mlm"], "two models or more"),
        ([encoder, bare], [], "list tasks"),
        ([encoder, bare], ["tasks=mlm", "seeds=1"], "One seed can't show"),
        ([encoder, bare], ["tasks=embed", "embed.run.seed=1"], "would repeat one fine-tuning"),
        ([encoder, bare], ["tasks=embed", "run.seed=1,2"], "Write seeds=1,2"),
        ([encoder, bare], ["tasks=mlm"], "In the task mlm: .*bare has no masked-LM head"),
        ([encoder, bare], ["tasks=retrieval/scifact"], "No data folder holds the task retrieval/scifact"),
        ([encoder, bare], ["tasks=retrieval", "retrieval.data.seq_len=99"], "reads at most 40 tokens"),
        ([encoder, bare], ["tasks=embed", "optimizer.lr=1e-4"], "finetune.optimizer.lr"),
        ([encoder, tmp_path / "absent"], ["tasks=retrieval"], "absent doesn't exist"),
    ]:
        with pytest.raises(UserError, match=message):
            compare(models, task_files, tmp_path / "out", *overrides)
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_command_tells_a_released_model_from_a_random_one(shared_data, tmp_path):
    name = "google/bert_uncased_L-2_H-128_A-2"
    transformers.set_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name)).save_pretrained(
        tmp_path / "random"
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "random")
    line = [
        "tasks=similarity,stsb",
        "seeds=1,2",
        "finetune.train.steps=1",
        "stsb.data.dev_rows=40",
        "stsb.data.train_rows=40",
    ]
    outcome = command(
        "compare", tmp_path / "random", name, *line, "--data", shared_data / "glue", "--output", tmp_path / "out"
    )
    assert f"{name} against random: better on similarity" in outcome.check().stdout
    assert json.loads((tmp_path / "out/results.json").read_text())["finished"] == 4
    assert f"{name} against random: better" in (tmp_path / "out/report.html").read_text()
