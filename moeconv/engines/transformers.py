"""transformers."""

from moeconv.engines.engine import Engine


class Transformers(Engine):
    name = "transformers"
    title = "transformers"
