"""The most that moeconv reads from an untrusted checkpoint. docs/guide.md lists these."""

MAX_JSON_BYTES = 256 * 2**20  # an index of two million names
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_JSON_VALUES = 8_000_000  # bounds the memory that parsing takes
MAX_JSON_DEPTH = 64
MAX_TENSORS = 2_000_000
MAX_DIMENSIONS = 8
MAX_EXPERTS = 65_536
MAX_LAYERS = 4_096
MAX_SEARCHED_BYTES = 16 * 2**20  # of a card or a module, which is searched for the names of other files
