"""Reads a family's facts out of transformers, by building its model without weights and watching it run.

The result is a table like those in `known/`. It serves twice: `python -m moeconv.models.families.introspection`
writes it there, and a checkpoint whose family is newer than those files is read with it directly.
Only the classes of the installed transformers are used, never a checkpoint's own code.
"""


class NotUnderstood(Exception):
    """The model does something that a family's table cannot say. The family then counts as unknown."""
