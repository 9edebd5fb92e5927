from moeconv.cli import main

main(prog_name="moeconv")
