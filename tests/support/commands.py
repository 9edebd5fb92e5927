from click.testing import CliRunner

from moeconv.cli import main


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
