"""The manual's examples: every command line parses, and those of Getting started run."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from benchmarks.__main__ import REAL_SCANS, SYNTHETIC
from benchmarks.__main__ import main as run_benchmark
from octfl.cli import app
from octfl.data.phantoms import write_phantoms
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
BENCHMARKS = sorted({*REAL_SCANS, *SYNTHETIC})
RECORDED = [name for name in BENCHMARKS if (ROOT / f"benchmarks/results/{name}.jsonl").exists()]
RECORDED_PART = {"race": ["concord-fast"], "volumes": ["cpu"]}
SMALL = "--engine local --set threads=1 --set device=cpu"


def words(line):
    """A command's arguments, without the shell's redirections and the brackets around optional parts."""
    found = shlex.split(re.sub(r"\[(--[^]]*)\]", r"\1", line).replace("\\\n", " "), comments=True)[1:]
    ends = [i for i, word in enumerate(found) if word in (">", ">>", "|", "&", "&&", "...")]
    return found[: min(ends, default=None)]


def commands(block):
    return re.findall(r"^ *(octfl (?:.*\\\n)*.*)", block, re.MULTILINE)


def examples(text):
    """Each command line, and whether it must be whole. One within a sentence may only name a command."""
    for language, block in FENCED.findall(text):
        if language == "sh":
            yield from ((line, True) for line in commands(block))
    prose = FENCED.sub("", text)
    yield from ((line, True) for line in re.findall(r"^ {4,}(octfl .*)", prose, re.MULTILINE))
    for span in re.findall(r"`([^`]+)`", prose):
        if found := re.search(r"(?:^|\s)(octfl\s[a-z-].*)", span, re.DOTALL):
            yield found[1], False


def mistake(line, whole):
    """What the real parser says against a command line, if anything. Nothing is run."""
    command, rest = typer.main.get_command(app), words(line)
    while hasattr(command, "commands") and rest and not rest[0].startswith("-"):
        if rest[0] not in command.commands:
            return f"No such command: {rest[0]}"
        command, rest = command.commands[rest[0]], rest[1:]
    if hasattr(command, "commands") and not rest:
        return "Missing command" if whole else None
    if not whole:
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        return next((f"No such option: {word}" for word in rest if word[:2] == "--" and word not in known), None)
    try:
        command.make_context("octfl", rest)
    except Exception as error:  # the class of typer's usage errors is private
        return f"{type(error).__name__}: {error}"
    return None


def test_every_command_line_parses():
    found = [(page.name, *example) for page in PAGES for example in examples(page.read_text(encoding="utf-8"))]
    assert sum(whole for _, _, whole in found) > 25
    assert [(page, line, why) for page, line, whole in found if (why := mistake(line, whole))] == []


@pytest.mark.parametrize(
    "text",
    [
        "```sh\noctfl data verify scans\n```",
        "```sh\noctfl data check scans --table labels.csv\n```",
        "```sh\noctfl simulate fed --method fedavg\n```",
        "```sh\noctfl report run \\\n  other\n```",
        "    octfl simulate fed --out run --rounds many",
        "Run `octfl audit verify --head`.",
        "Run `octfl labels\nshow`.",
    ],
)
def test_a_wrong_command_line_is_noticed(text):
    ((line, whole),) = examples(text)
    assert mistake(line, whole)


def test_links_outside_the_manual_lead_to_files():
    """MkDocs checks the links within docs/, but not those of the README and the other pages beside it."""
    texts = [page.read_text(encoding="utf-8") for page in ROOT.glob("*.md")]
    targets = re.findall(r'(?:\]\(|src=")(?!https:)([^)"#]+)', "".join(texts))
    assert len(targets) > 25
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_each_benchmark_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in BENCHMARKS if f"benchmarks {name}" not in manual and f"| `{name}` |" not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED)
def test_each_benchmark_prints_its_recorded_results(name, capsys, monkeypatch):
    # A case without a recorded result must fail here, and not start a long measurement.
    monkeypatch.delattr(f"benchmarks.{name.replace('-', '_')}.measure")
    run_benchmark([name, "--only", *RECORDED_PART.get(name, [""])])
    assert len(capsys.readouterr().out.strip().splitlines()) > 2


@pytest.mark.slow
def test_getting_started_runs_from_top_to_bottom(tmp_path, monkeypatch, cli, capsys):
    text = (ROOT / "docs/tutorial/getting-started.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    write_phantoms(Path("scans"), per_class=32, seed=0)
    printed = ""
    for language, block in FENCED.findall(text):
        if language == "python":
            exec(block, {})
            printed += capsys.readouterr().out
            continue
        assert len(commands(block)) == len(block.splitlines()), "a line that this test would not run"
        for line in commands(block):
            small = SMALL.split() if line.startswith("octfl simulate") else []
            result = cli(*words(line), *small)  # an option's last value wins
            assert result.status == 0, f"{line}\n{result.err}"
            printed += result.out

    for expected in ("128 scans", "macro-F1", "file,frame,original_label,label,source", "is intact"):
        assert expected in printed
    assert re.search(r"^site-5 (clean|noisy|undetermined) \d+$", printed, re.MULTILINE)
    listed = re.findall(
        r"`([^`]+)`", "".join(re.findall(r"^\|[^|]*", text.split("## The run's folder")[1], re.MULTILINE))
    )
    assert len(listed) > 5
    assert [name for name in listed if not Path("run", name.replace("NAME", "site-1")).exists()] == []
