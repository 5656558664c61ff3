"""Regenerate docs/commands.md, and the output in every `console` block of the docs.

With --check, change nothing, and fail if anything is out of date. It runs the tokroof of the
Python that runs it, in an empty folder, so it also tries an installed copy.
"""

import difflib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from tokroof.cli.app import COMMANDS, app

ROOT = Path(__file__).resolve().parents[1]
CONSOLE = re.compile(r"```console\n\$ (tokroof [^\n]*)\n.*?```", re.S)
PYTHON = re.compile(r"```python\n(.*?)```", re.S)
# An example that names an address is never run: whatever listens there isn't ours.
NEEDS_SERVER = re.compile(r"://|\bbench\b")
# The one line that depends on today's date.
OLD_PRICE = re.compile(r"(Warning: )?A price from \S+ is over six months old[^.]*\.\n")
SHARED_BY = 5  # a flag of this many commands is described once


def run(arguments, folder):
    settings = {"COLUMNS": "80", "NO_COLOR": "1", "TOKROOF_HOME": folder, "TOKROOF_PRICES": ""}
    done = subprocess.run(
        arguments, cwd=folder, env=os.environ | settings, capture_output=True, encoding="utf-8"
    )
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        sys.exit(f"{shlex.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def with_outputs(text, folder):
    def block(match):
        program = Path(sys.executable).with_name("tokroof")
        output = OLD_PRICE.sub("", run([str(program), *shlex.split(match[1])[1:]], folder))
        return f"```console\n$ {match[1]}\n{output.rstrip()}\n```"

    for code in PYTHON.findall(text):
        if not NEEDS_SERVER.search(code):
            run([sys.executable, "-c", code], folder)
    return CONSOLE.sub(lambda m: m[0] if NEEDS_SERVER.search(m[1]) else block(m), text)


def rows(command):
    context = click.Context(command)
    for parameter in command.params:
        name, meaning = parameter.get_help_record(context)
        yield f"| `{name}` | {' '.join(meaning.split())} |"


def reference():
    commands = {}
    for name in COMMANDS:
        commands[name] = command = app.get_command(click.Context(app), name)
        commands |= {
            f"{name} {sub}": each for sub, each in getattr(command, "commands", {}).items()
        }
    uses = Counter(row for command in commands.values() for row in rows(command))
    shared = [row for row, count in uses.items() if count >= SHARED_BY]
    header = ["| Argument or flag | Meaning |", "|---|---|"]
    lines = [
        "# Commands\n",
        "Generated from the command line's own help by `python scripts/update_docs.py`.\n",
        "The exit status is 0 for an answer, 1 where the answer is no (it doesn't fit, there is no",
        "plan, a check failed) and 2 for bad input. Results go to standard output, and progress",
        "and errors to standard error. `32k` is 32,768 in a length, and 32,000 in a count.\n",
        "## Shared flags\n",
        *header,
        *shared,
    ]
    for name, command in commands.items():
        own = [row for row in rows(command) if row not in shared]
        also = [re.search(r"`[^ `]+", row)[0] + "`" for row in rows(command) if row in shared]
        about = re.sub(r"^(tokroof .*)", r"    \1", command.help, flags=re.M)
        lines += [f"\n## tokroof {name}\n", about, *(["", *header, *own] if own else [])]
        lines += [f"\nAlso: {', '.join(also)}."] if also else []
    return "\n".join(lines) + "\n"


def main():
    checking, stale = "--check" in sys.argv, False
    commands = ROOT / "docs" / "commands.md"
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted({ROOT / "README.md", commands, *(ROOT / "docs").glob("*.md")}):
            old = path.read_text(encoding="utf-8") if path.exists() else ""
            new = reference() if path == commands else with_outputs(old, folder)
            if new != old and checking:
                stale = True
                print(
                    *difflib.unified_diff(old.splitlines(), new.splitlines(), path.name), sep="\n"
                )
            elif new != old:
                path.write_text(new, encoding="utf-8")
    if stale:
        sys.exit("The docs are out of date; run python scripts/update_docs.py.")


if __name__ == "__main__":
    main()
