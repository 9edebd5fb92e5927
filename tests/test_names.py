import ast
from collections import Counter
from pathlib import Path

import moeconv


def test_no_class_name_means_two_things():
    names = Counter(
        node.name
        for path in Path(moeconv.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
