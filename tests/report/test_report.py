"""The page, read by a parser and by a real browser."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from megabpdec.errors import UserError
from megabpdec.finetune.results import METADATA_FORMAT
from megabpdec.report.page import write_report
from megabpdec.report.runs import read_folders
from megabpdec.training.run_dir import Status, write_status
from tests.cluster.conftest import require
from tests.study.studies import made_up_study

MARKUP = '"><img src=x onerror=alert(1)><b>$x^$ {{ 7 * 7 }} & é'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def write_run(folder, lines, tail="", **decoder):
    folder.mkdir()
    (folder / "config.resolved.yaml").write_text(json.dumps({"decoder": decoder, "model": {"hidden": 64}}))
    write_status(folder, Status("running", 0))
    numbered = ({"step": step, "tokens": 10 * step} | line for step, line in enumerate(lines, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in numbered) + tail)
    return folder


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Of a study, and of two runs that are still training, with markup wherever a user can put it."""
    folder = tmp_path_factory.mktemp("report")
    lines = [{"loss": 3, "grad_norm": None}, {"loss": None, "grad_norm": None, f"valid_loss/{MARKUP}": 2.5}]
    runs = [write_run(folder / MARKUP, lines, '{"step": 3, "lo', kind=MARKUP), write_run(folder / "new", [], kind="a")]
    scores = {"mlm": {1: 70, 2: 75, 3: 80}, "ahead": {1: 71, 2: 76.1, 3: 81}, "level": {1: 72, 2: 73, 3: 80}}
    write_report([*runs, made_up_study(folder / "study", scores)], folder / "page.html")
    return folder / "page.html"


def assert_is_plain(page):
    assert page.texts.count(MARKUP) >= 4 and f"valid_loss/{MARKUP}" in page.texts
    assert not {"img", "b", "script"} & {tag for tag, _ in page.elements} and not page.values("onerror")
    links = page.values("href") + page.values("xlink:href") + page.values("src")
    assert all(link.startswith(("#", "data:")) for link in links)


def test_users_text_stays_text_and_nothing_is_fetched(page):
    assert_is_plain(Page(page.read_text()))


def test_it_shows_what_differs_and_which_way_is_better(page):
    text = page.read_text()
    differing = Page(text.partition('id="differing"')[2].partition("</table>")[0]).texts
    assert "decoder.kind" in differing and "model.hidden" not in differing
    assert Page(text).values("data-metric") == ["loss", f"valid_loss/{MARKUP}"]
    verdicts = [words for words in Page(text).texts if words.endswith((" better", " worse"))]
    assert verdicts == ["+1.03 ± 0.14 better", "+0.103 ± 0.014 worse"]  # a score, then a loss


@pytest.mark.slow
def test_a_browser_opens_it_without_a_complaint(page, tmp_path):
    require(None if shutil.which("chromium") else "chromium")
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}", "--enable-logging=stderr"]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]

    def opened(path):
        return subprocess.run(["chromium", *options, path.as_uri()], capture_output=True, text=True, timeout=120)

    done = opened(page)
    assert done.returncode == 0 and ":CONSOLE" not in done.stderr, done.stderr
    assert_is_plain(Page(done.stdout))
    # The page's own policy makes any fetch a complaint, which this shows that we would see.
    (tmp_path / "fetching.html").write_text(page.read_text().replace("<body>", '<body><img src="absent.png">'))
    assert ":CONSOLE" in opened(tmp_path / "fetching.html").stderr


def test_a_real_run_gets_every_usual_chart(trainings, tmp_path):
    run = trainings.once()
    write_report([run.folder], tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    wanted = {"loss", "valid_loss", "valid_encoder_loss", "valid_mask_accuracy", "lr", "grad_norm", "tokens_per_s"}
    wanted.add("valid_export_loss")
    assert f"{run.column('valid_export_loss')[-1]:.3f}" in page.texts
    assert str(run.folder.parents[1]) not in (tmp_path / "page.html").read_text() and "…/all" in " ".join(page.texts)
    assert wanted <= set(page.values("data-metric")) and f"{run.column('valid_encoder_loss')[-1]:.3f}" in page.texts


def test_a_long_run_is_drawn_as_means_that_leave_out_nulls(tmp_path):
    losses = np.random.default_rng(0).random(1000)
    lines = [{"loss": None if index == 5 else loss} for index, loss in enumerate(losses)]
    curve = read_folders([write_run(tmp_path / "run", lines)]).runs[0].curves["loss"]
    losses[5] = np.nan
    assert curve.values == pytest.approx(np.nanmean(losses.reshape(250, 4), 1))
    assert curve.tokens[:2].tolist() == [25, 65] and curve.last == losses[-1]


def test_validation_is_drawn_from_step_0_where_a_run_has_it(tmp_path):
    old, new = (write_run(tmp_path / name, [{"loss": 4}, {"loss": 3, "valid_loss": 2}]) for name in ("old", "new"))
    (new / "validation.step0.json").write_text('{"step": 0, "valid_loss": 7.5, "valid_mask_loss": null}')
    curves = [run.curves["valid_loss"] for run in read_folders([old, new]).runs]
    points = [(curve.tokens.tolist(), curve.values.tolist(), curve.last) for curve in curves]
    assert points == [([20], [2], 2), ([0, 20], [7.5, 2], 2)]


def test_the_page_holds_no_path_and_still_tells_runs_apart(tmp_path):
    runs = []
    for user in ("ada", "bob"):
        corpus, lines = f"/home/{user}/secret plans/wiki", [{f"valid_loss//home/{user}/secret/wiki": 2}]
        (tmp_path / f"secret-{user}").mkdir()
        runs.append(write_run(tmp_path / f"secret-{user}/run", lines, blend={corpus: 1}, files=[f"0.5:{corpus}"]))
    stored = Path(__file__).parents[1] / "stored/version-1"  # its files name /example
    write_report([*runs, *(stored / name for name in ("study", "tuned"))], tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert not re.findall(rf"secret|\bada\b|\bbob\b|/example|{tmp_path}|{stored}", text)
    assert {"run", "run (2)", "{…/wiki: 1}", "{…/wiki (2): 1}", "run, step 3"} <= set(Page(text).texts)


def test_fine_tuned_models_are_listed_with_their_scores(tmp_path):
    trials = [{"lr": 1e-4, "seed": seed, "score": f1, "scores": {"f1": f1}} for seed, f1 in enumerate([80, 84])]
    record = {"task": "mrpc", "model": MARKUP, "data": "glue", "settings": {}, "trials": trials}
    METADATA_FORMAT.write(tmp_path / "finetune.json", record)
    write_report([tmp_path], tmp_path / "page.html")
    assert {"mrpc", MARKUP, "f1 82.00 ± 2.83"} <= set(Page((tmp_path / "page.html").read_text()).texts)


def test_refusals(tmp_path):
    run, output = write_run(tmp_path / "run", [{}]), tmp_path / "page.html"
    for _ in range(2):  # an earlier report is replaced
        write_report([run], output)
    with pytest.raises(UserError, match="isn't a report"):
        write_report([run], run / "metrics.jsonl")
    with pytest.raises(UserError, match="is not a run"):
        write_report([tmp_path / "absent"], output)
    with pytest.raises(UserError, match="line 2"):
        write_report([write_run(tmp_path / "damaged", [{}], "[]\n")], output)
