from moeconv.cli import run

run()
