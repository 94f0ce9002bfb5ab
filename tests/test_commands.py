"""The commands agree with one another, and the manual's with them."""

import re
import shlex
import subprocess
import sys
from collections import defaultdict

import pytest
import typer.main

from megabpdec import __version__
from megabpdec.cli import app
from megabpdec.config import load_config, preset_names
from megabpdec.config.loading import DEFAULTS
from megabpdec.finetune.settings import FINETUNE_SETTINGS
from megabpdec.study.spec import STUDY_SETTINGS
from tests.jobs import command
from tests.tutorials import ROOT, blocks_of

COMMANDS = {name: each for name, each in typer.main.get_command(app).commands.items() if not each.hidden}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *ROOT.glob("CONTRIBUTING.md")]


def check_calls(text):
    """Each call parses, and its preset takes its settings. Returns the commands that are called."""
    calls = re.findall(r"\bmegabpdec ([a-z].*)", text.replace("\\\n", ""))
    for call in calls:
        name, *words = shlex.split(re.sub(r"\[[-a-z].*\]|\$still|\$\w+(?=/16)", "", call), comments=True)
        given = COMMANDS[name].make_context(name, words).params
        if given.get("config") in preset_names() and "overrides" in given:
            load_config(given["config"], given["overrides"] or [])
    return {call.split()[0] for call in calls}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_has_json_a_short_summary_and_an_example_that_parses(name):
    each = COMMANDS[name]
    assert "--json" in {option for parameter in each.params for option in parameter.opts}
    assert all(parameter.help for parameter in each.params)
    assert not each.get_short_help_str(limit=63).endswith("...")
    shown = command(name, "--help").check().stdout
    assert check_calls(re.split(r"Examples?:", shown)[1]) == {name}


def test_an_option_takes_the_same_kind_of_value_everywhere():
    values = defaultdict(set)
    for each in COMMANDS.values():
        for parameter in each.params:
            values[parameter.opts[0]].add(parameter.metavar)
    assert {option: kinds for option, kinds in values.items() if option[0] == "-" and len(kinds) > 1} == {
        "--output": {"DIR", "FILE", "PREFIX"},
        "--gpus-per-node": {"N", "[TYPE:]N"},  # SLURM has names of its own for GPUs
        "--step": {"N", "N|best"},  # only a run that has been trained has a best step
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_a_mistake_on_the_command_line_reads_as_any_other_error(name):
    outcome = command(name, "--jsn")
    assert outcome.stderr == outcome.error() + "\n" and outcome.stdout == "" and outcome.codes == [2]
    assert "--json" in outcome.stderr and f"See `megabpdec {name} --help`" in outcome.stderr


def test_one_rank_reports_it():
    outcome = command("train", ranks=3)
    assert outcome.codes == [2, 0, 0] and outcome.stderr.count("error: ") == 1


def test_train_tells_a_script_how_it_ended(trainings):
    run = trainings.run("run.stop_step=1 --json", ranks=2)
    assert run.outcome.json() == {"state": "stopped", "step": 1, "reason": "stop_step"}


def test_help_and_the_version_need_nothing_slow():
    def run(*words):
        program = [sys.executable, "-X", "importtime", "-m", "megabpdec", *words]
        done = subprocess.run(program, capture_output=True, text=True, check=True)
        assert not re.search(r"\| +(torch|numpy|transformers)$", done.stderr, re.MULTILINE)
        return done.stdout

    assert run("--version") == f"megabpdec {__version__}\n"
    assert run() == run("--help") and "preprocess" in run()


def test_the_manual_shows_every_command_and_each_call_parses():
    calls = [code for page in PAGES for language, code in blocks_of(page) if language in ("", "sh")]
    assert check_calls("\n".join(calls)) == set(COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_keys_and_links_exist(page):
    text = page.read_text()
    sections = "|".join(
        {key.partition(".")[0] for key in [*DEFAULTS, *FINETUNE_SETTINGS, *STUDY_SETTINGS] if "." in key}
    )
    keys = set(re.findall(rf"(?<=[` ])(?:{sections})\.[a-z_]+(?=[`=])", text))
    files = {
        key for key in keys if key.endswith((".json", ".log", ".tsv", ".csv", ".parquet", ".safetensors", ".conll"))
    }
    assert keys - files - {*DEFAULTS, *FINETUNE_SETTINGS, *STUDY_SETTINGS} <= {
        "model.encoder",
        "model.decoder",
    }  # the Python API's
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\| \[.*?\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text())) == {
        page.name for page in ROOT.glob("docs/*.md")
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_it_names_exist(page):
    named = re.findall(r"`((?:\w+/)+\w+\.(?:py|cpp|h))`", page.read_text())
    assert [name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "megabpdec"))] == []
