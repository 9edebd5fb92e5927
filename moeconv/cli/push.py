from typing import Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.terminal import TerminalProgress, say, say_json
from moeconv.units import show_size


@click.command()
@click.argument("model", metavar="DIR")
@click.argument("repo_id")
@options.private
@click.option("--revision", metavar="BRANCH", help="The branch to push to. It is made if need be.")
@options.base_model
@click.option("--source", metavar="SRC", help="Also verify against the model that it was made from.")
@click.option("--engine", metavar="vllm|sglang|trtllm", help="Verify for this engine alone.")
@options.family
@options.device
@options.include
@options.force
@click.option("--dry-run", is_flag=True, help="Verify, and show the files and the card. Nothing changes on the Hub.")
@options.as_json
def push(as_json: bool, **given: Any) -> None:
    """Verify DIR, and upload it to the Hub with a model card."""
    with TerminalProgress() as progress:
        done = moeconv.push(**options.given(given), progress=progress)
    if as_json:
        return say_json(done.to_dict())
    if done.commit is None:
        for line in done.card.splitlines():
            say(line)
    say(f"{'Pushed' if done.commit else 'Would push'} {show_size(done.bytes)} to {done.repo}: {', '.join(done.files)}")
    if done.deleted:
        say(f"{'Deleted' if done.commit else 'Would delete'} there: {', '.join(done.deleted)}")
    if done.commit:
        say(done.commit)
