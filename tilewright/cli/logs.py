"""`tilewright logs`: look into tuning logs, and move records between them."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.options import Json, Log
from tilewright.cli.printing import first_few, show, show_json, show_result, table
from tilewright.errors import OptionError
from tilewright.files import claim_output, default_log
from tilewright.reports.units import counted, duration, rate
from tilewright.tuning_logs import Changes, TuningLog, exchange
from tilewright.tuning_logs.readable import printable, printable_lines, read_trace
from tilewright.tuning_logs.summary import Detail, Summary, detail, matching, summarise

DEFAULT_PAGE = Path("report.html")

app = typer.Typer(help="Inspect, merge, export, import and prune tuning logs.", no_args_is_help=True)

LogArgument = Annotated[Path | None, typer.Argument(metavar="LOG", help=options.LOG_HELP, readable=False)]


@app.command("list")
def list_tasks(path: LogArgument = None, log: Log = None, as_json: Json = False) -> None:
    """Print a row for each task and target: its trials, failures, best time and share of each model's time."""
    source, summaries = _chosen_log(path, log), []
    # Before the first tuning job there is no default log, which is nobody's mistake.
    if path or log or source.exists():
        with TuningLog.open(source, write=False) as opened:
            summaries = summarise(opened)
    if as_json:
        show_json({"tasks": [each.as_json() for each in summaries]})
    elif summaries:
        headings = ["task", "key", "target", "trials", "failures", "best", "GFLOP/s", "winner", "share of models"]
        show("\n".join(table([headings, *map(_row, summaries)], numbers=range(3, 7))))
        if any(each.passes_peak for each in summaries):
            show("* above the machine's peak, because Winograd's method saves multiplications that are counted")
    else:
        show(f"{source} has no trials")


@app.command("show")
def show_tasks(
    path: LogArgument = None,
    name: Annotated[str | None, typer.Argument(metavar="TASK", help="A task's name, or the start of its key.")] = None,
    task: Annotated[str | None, typer.Option("--task", metavar="TASK", help="The same as TASK.")] = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Print a task's expression, best schedule, best trials and failures; or, without a task, all tasks briefly."""
    if path and log and name is None and task is None:
        path, name = None, str(path)
    if name is not None and task not in (None, name):
        raise OptionError(f"two tasks were given, {name!r} and {task!r}; give one")
    source, wanted = _chosen_log(path, log), name or task
    with TuningLog.open(source, write=False) as opened:
        summaries = summarise(opened)
        if wanted:
            summaries = matching(summaries, wanted)
        if as_json:
            show_json({"tasks": [detail(opened, each).as_json() for each in summaries]})
        else:
            blocks = [_in_full(detail(opened, each)) if wanted else _briefly(each) for each in summaries]
            show("\n\n".join(map("\n".join, blocks)) or f"{source} has no trials")


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="LOG...", help="The logs to read.")],
    output: Annotated[Path, options.output("The log to create, or to add to.", "--log")],
    as_json: Json = False,
) -> None:
    """Add the records of several logs to one. Records that it already has are skipped."""
    _print_changes(exchange.merge(sources, output), output, as_json)


@app.command()
def export(
    path: LogArgument = None,
    output: Annotated[Path | None, options.output("The .jsonl file to write. By default, stdout.")] = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Write a log as JSON Lines."""
    source = _chosen_log(path, log)
    if output := options.file_or_stdout(output):
        claim_output(output)
        records = exchange.export_jsonl(source, output)
        message = f"wrote {output}: {counted(records, 'record')}"
        show_result(message, as_json, output=output, records=records, text=None)
    elif as_json:
        records = exchange.write_jsonl(source, lines := io.BytesIO())
        show_json({"output": None, "records": records, "text": lines.getvalue().decode()})
    else:
        exchange.write_jsonl(source, sys.stdout.buffer)
        sys.stdout.buffer.flush()


@app.command("import")
def import_records(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="The JSON Lines file to read.")],
    path: LogArgument = None,
    log: Annotated[
        Path | None, options.output("The log to create, or to add to. By default, the user's own.", "--log")
    ] = None,
    as_json: Json = False,
) -> None:
    """Add the records of a JSON Lines file to a log: all of them, or none if a line is bad."""
    into = _chosen_log(path, log)
    _print_changes(exchange.import_jsonl(source, into), into, as_json)


@app.command()
def prune(
    keep: Annotated[int, typer.Option("--keep", help="How many trials of each task and target to keep.")],
    path: LogArgument = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Delete all but the best trials, and shrink the file. Winners always stay."""
    if keep < 0:
        raise OptionError(f"--keep is a whole number from 0, not {keep}")
    source = _chosen_log(path, log)
    deleted = exchange.prune(source, keep=keep)
    show_result(f"deleted {counted(deleted, 'trial')} from {source}", as_json, log=source, deleted=deleted)


@app.command()
def report(
    path: LogArgument = None,
    output: Annotated[Path, options.output(f"The page to write. By default, {DEFAULT_PAGE}.")] = DEFAULT_PAGE,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page: convergence, predictions, failures and the best schedules."""
    from tilewright.reports.tuning import write_report

    claim_output(output)
    summaries = write_report(_chosen_log(path, log), output)
    tasks, trials = len({each.task.key for each in summaries}), sum(each.trials for each in summaries)
    message = f"wrote {output}: {counted(tasks, 'task')}, {counted(trials, 'trial')}"
    show_result(message, as_json, output=output, tasks=tasks, trials=trials)


def _chosen_log(argument: Path | None, option: Path | None) -> Path:
    if argument and option and argument != option:
        raise OptionError(f"two logs were given, {argument} and {option}; give one")
    return argument or option or default_log()


def _print_changes(changes: Changes, log: Path, as_json: bool) -> None:
    added = (
        f"{counted(changes.tasks, 'task')}, {counted(changes.trials, 'trial')} and {counted(changes.winners, 'winner')}"
    )
    retired = f", and retired {counted(changes.retired, 'winner')}" if changes.retired else ""
    counts = {"graph decision": changes.decisions, "mixture": changes.mixtures}
    retired += "".join(f"; {counted(count, noun)}" for noun, count in counts.items() if count)
    show_result(f"added {added} to {log}{retired}", as_json, output=log, log=log, **vars(changes))


def _row(summary: Summary) -> list[str]:
    names = [printable(summary.task.name, 60), summary.short_key, printable(summary.target, 80)]
    speed = rate(summary.gflops) + "*" * summary.passes_peak
    figures = [f"{summary.trials:,}", f"{summary.failed:,}", duration(summary.seconds), speed]
    models = first_few([f"{use.share:.1%} of {printable(use.name, 40)}" for use in summary.uses])
    return [*names, *figures, "yes" if summary.has_winner else "no", models]


def _headline(summary: Summary) -> list[str]:
    facts = f"  {counted(summary.trials, 'trial')}, {summary.failed:,} failed"
    if summary.best:
        facts += f"; {'winner' if summary.has_winner else 'no winner, fastest trial'} {duration(summary.seconds)}"
    if summary.gflops:
        facts += f", {rate(summary.gflops)} GFLOP/s"
    return [printable(f"{summary.task.name} ({summary.short_key}) on {summary.target}"), facts]


def _briefly(summary: Summary) -> list[str]:
    chosen = _decisions(summary.best.trace) if summary.best else ""
    return _headline(summary) + ([f"  {printable(chosen)}"] if chosen else [])


def _in_full(found: Detail) -> list[str]:
    best = found.summary.best
    sections = {"Expression": printable_lines(found.summary.task.expression)}
    if best:
        trace = read_trace(best.trace)
        sections[f"Best schedule, by {printable(best.rule)}"] = [printable(step) for step in trace.steps]
        sections["Decisions"] = table([name, str(value)] for name, value in trace.decisions.items())
    trials = [[duration(each.seconds), duration(each.predicted), _decisions(each.trace)] for each in found.fastest]
    if trials:
        sections["Best trials"] = table([["measured", "predicted", "decisions"], *trials], numbers=[0, 1])
    causes = ([f"{each.count:,}", each.status, printable(each.error, 200)] for each in found.causes)
    sections["Most common failures"] = table(causes, numbers=[0])
    lines = _headline(found.summary)
    for title, body in sections.items():
        if any(body):
            lines += ["", title, *(f"  {line}" for line in body)]
    return lines


def _decisions(trace: str) -> str:
    return ", ".join(f"{name}={value}" for name, value in read_trace(trace).decisions.items())
