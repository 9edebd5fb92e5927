"""The names and config under which an engine loads a format. One description writes and reads."""
