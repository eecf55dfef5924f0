"""The `changeover` command. Commands import torch only once they run, so that `--help` is quick."""

import sys

import typer

from changeover.cli.bench.command import bench
from changeover.cli.doctor.command import doctor
from changeover.cli.grpo.command import grpo
from changeover.cli.plan.command import plan
from changeover.cli.push.command import push
from changeover.cli.store.command import export, versions
from changeover.errors import ChangeoverError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(grpo)
app.command()(push)
app.command()(versions)
app.command()(export)
app.command()(plan)
app.command()(bench)
app.command()(doctor)


@app.callback()
def changeover() -> None:
    """Move a sharded trainer's weights into a sharded inference engine."""


def main() -> None:
    try:
        app(prog_name="changeover")
    except ChangeoverError as error:
        sys.exit(f"error: {error}")
