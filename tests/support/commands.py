from click.testing import CliRunner

from moeconv.cli import main


def run(*words):
    """Run a moeconv command in this process. Any exception that would show a traceback fails the test."""
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
