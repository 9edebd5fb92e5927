"""The command `push`."""

from typing import Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.terminal import TerminalProgress, say, say_json
from moeconv.engines.registry import SERVING_ENGINES
from moeconv.units import show_size


@click.command()
@click.argument("model", metavar="DIR")
@click.argument("repo_id")
@options.private
@click.option("--revision", metavar="BRANCH", help="The branch to push to. It is made if need be.")
@options.base_model
@click.option("--source", metavar="SRC", help="Also verify against the model that it was made from.")
@click.option("--engine", metavar="|".join(SERVING_ENGINES), help="Verify for this engine alone.")
@options.family
@options.device
@options.include
@options.force
@click.option("--dry-run", is_flag=True, help="Verify, and show the files and the card. Nothing changes on the Hub.")
@options.as_json
def push(as_json: bool, **flags: Any) -> None:
    """Verify DIR, and upload it to the Hub with a model card."""
    with TerminalProgress() as progress:
        publication = moeconv.push(**options.without_unset(flags), progress=progress)
    if as_json:
        say_json(publication.to_dict())
        return

    upload = f"{show_size(publication.bytes)} to {publication.repo}: {', '.join(publication.files)}"
    deleted = ", ".join(publication.deleted)
    if publication.commit is None:
        for line in publication.card.splitlines():
            say(line)
        say(f"Would push {upload}")
        if deleted:
            say(f"Would delete there: {deleted}")
    else:
        say(f"Pushed {upload}")
        if deleted:
            say(f"Deleted there: {deleted}")
        say(publication.commit)
