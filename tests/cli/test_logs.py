import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tilewright.cli.logs import app
from tilewright.errors import FileError, LogError, OptionError
from tilewright.files import default_log
from tilewright.tuning_logs import TaskInfo, Trial, TuningLog

TRACE = '{"version":1,"steps":[["decided",null,["2.rows",6],{}],["split",2,[{"axis":[2,4]},6],{}]]}'


def logs(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def answer(*arguments):
    return json.loads(logs(*arguments, "--json"))


def files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def edit(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Runs each test beside `a.db`, where a matmul has four trials and a winner, and a softmax has one trial."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_HOME", str(tmp_path / "home"))
    outcomes = [("ok", 0.004, ""), ("ok", 0.001, ""), ("cut", 0.0005, ""), ("crash", None, "SIGSEGV")]
    with TuningLog.open("a.db", write=True) as log:
        log.add_task(TaskInfo("ab12" * 16, "matmul", "C = A @ B", 10**8, ()))
        log.add_task(TaskInfo("cd34" * 16, "softmax", "", 0, ()))
        log.add_all(Trial("ab12" * 16, "zen3", "rule@1", TRACE, *each[:2], error=each[2]) for each in outcomes)
        log.add(Trial("cd34" * 16, "zen3", "rule@1", "[1]", "ok", 3e-6))
        log.set_winner(Trial("ab12" * 16, "zen3", "rule@1", TRACE, "ok", 0.002))


def test_list_gives_the_winners_time_or_else_the_fastest_trials():
    assert [" ".join(line.split()) for line in logs("list", "a.db").splitlines()] == [
        "task key target trials failures best GFLOP/s winner share of models",
        "matmul ab12ab12ab zen3 4 1 2 ms 50.0 yes",
        "softmax cd34cd34cd zen3 1 0 3 us - no",
    ]
    rows = [(row["trials"], row["best_seconds"], row["gflops"]) for row in answer("list", "--log", "a.db")["tasks"]]
    assert rows == [(4, 0.002, 50), (1, 3e-6, None)]


def test_the_default_log_is_used_when_none_is_named():
    assert answer("list") == {"tasks": []} and "no trials" in logs("list") and not default_log().exists()
    logs("export", "a.db", "-o", "a.jsonl")
    logs("import", "a.jsonl")
    assert answer("list") == answer("list", str(default_log())) == answer("list", "a.db")


@pytest.mark.parametrize("arguments", ["a.db matmul", "a.db --task ab1", "--log a.db --task matmul", "--log a.db ab"])
def test_show_one_task(arguments):
    text = logs("show", *arguments.split())
    assert all(part in text for part in ("C = A @ B", "s2.split(s2.a4, 6)", "2.rows", "4 ms", "SIGSEGV"))
    [shown] = answer("show", *arguments.split())["tasks"]
    assert shown["schedule"]["decisions"] == {"2.rows": 6}
    assert [trial["seconds"] for trial in shown["best_trials"]] == [0.001, 0.004]
    assert shown["causes"] == [{"status": "crash", "error": "SIGSEGV", "count": 1}]


def test_show_without_a_task_covers_all():
    assert all(part in logs("show", "a.db") for part in ("matmul", "2.rows=6", "softmax"))
    assert [each["name"] for each in answer("show", "a.db")["tasks"]] == ["matmul", "softmax"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show a.db conv", r"no task .*'conv'.* matmul \(ab12ab12ab\), softmax"),
        ("show a.db matmul --task softmax", "two tasks"),
        ("list a.db --log b.db", "two logs"),
    ],
)
def test_mistaken_arguments(command, message):
    with pytest.raises(OptionError, match=message):
        logs(*command.split())


@pytest.mark.parametrize("into", ["b.db", "--log b.db", "-o b.db"])
def test_export_and_import_through_a_windows_editor(into):
    assert answer("export", "a.db", "-o", "a.jsonl")["records"] == 8
    text = logs("export", "a.db")
    assert text == Path("a.jsonl").read_text()
    Path("a.jsonl").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert logs("import", "a.jsonl", *into.split()) == "added 2 tasks, 5 trials and 1 winner to b.db\n"
    assert logs("export", "b.db") == text


def test_merging_into_an_input_adds_to_it():
    shutil.copy("a.db", "b.db")
    assert answer("prune", "b.db", "--keep", "1")["deleted"] == 3
    assert answer("merge", "a.db", "b.db", "-o", "b.db")["trials"] == 3
    assert answer("merge", "a.db", "b.db", "-o", "c.db")["trials"] == 5
    assert answer("list", "a.db") == answer("list", "b.db") == answer("list", "c.db")


def test_report():
    assert answer("report", "a.db", "-o", "page.html") == {"output": "page.html", "tasks": 2, "trials": 5}
    assert "s2.split(s2.a4, 6)" in Path("page.html").read_text()


@pytest.mark.parametrize("command", ["export", "report"])
@pytest.mark.parametrize("output", ["a.db", "link.db", "hard.db", "other.db", "no/folder"])
def test_an_output_never_replaces_a_log(command, output):
    Path("link.db").symlink_to("a.db")
    Path("hard.db").hardlink_to("a.db")
    shutil.copy("a.db", "other.db")
    before = files()
    with pytest.raises(FileError, match="cannot write"):
        logs(command, "a.db", "-o", output)
    assert files() == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("some notes\n"), "not a Tilewright tuning log"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "damaged"),
        (lambda path: edit(path, "PRAGMA user_version = 99"), "newer release"),
    ],
    ids=["not a log", "damaged", "newer"],
)
def test_every_command_refuses_a_bad_log_and_leaves_it_untouched(spoil, cause):
    logs("export", "a.db", "-o", "a.jsonl")
    spoil(Path(shutil.copy("a.db", "bad.db")))
    before = files()
    readers = ["list", "show", "export", "export -o out", "report", "merge -o out a.db"]
    for command in [*readers, "merge a.db -o", "import a.jsonl", "prune --keep 1"]:
        with pytest.raises(LogError, match=rf"bad\.db: .*{cause}"):
            logs(*command.split(), "bad.db")
        assert files() == before


@pytest.mark.parametrize("change", ["seconds = 'fast'", "target = x'41'", "task = ''", "trace = '{'"])
def test_a_row_edited_into_nonsense_is_reported(change):
    edit("a.db", f"UPDATE trials SET {change}")
    for command in ("list", "show", "report"):
        with pytest.raises(LogError, match="damaged"):
            logs(command, "a.db")


def test_a_bad_line_is_named_and_changes_nothing():
    Path("bad.jsonl").write_text(logs("export", "a.db").replace('"uid": "', '"uid": "new') + "\n{oops\n")
    before = files()
    with pytest.raises(LogError, match=r"bad\.jsonl, line 10"):
        logs("import", "bad.jsonl", "a.db")
    assert files() == before


def test_text_from_a_log_is_printed_as_text():
    evil = "[red]x[/nope]\x1b[2J\x9b\r\a"
    trace = json.dumps({"version": 1, "steps": [["decided", None, [evil, evil], {}], [evil, 0, [], {}]]})
    with TuningLog.open("evil.db", write=True) as log:
        log.add_task(TaskInfo(evil, evil, evil, 1, ()))
        log.add_all(Trial(evil, evil, evil, trace, status, 1.0, error=evil) for status in ("ok", "wrong"))
    for command in ("list", "show", "show --task [red]", "show --json", "export"):
        text = logs(*command.split(), "evil.db")
        assert "[red]x[/nope]" in text and text.replace("\n", "").isprintable()
    with pytest.raises(OptionError) as refusal:
        logs("show", "evil.db", "absent")
    assert str(refusal.value).isprintable()
