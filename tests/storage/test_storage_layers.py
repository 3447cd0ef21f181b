"""The modules of `storage/` import each other in one direction, also inside functions."""

import graphlib
import re
from pathlib import Path

import fastshard.storage


def test_there_is_no_import_circle():
    imports = {
        path.stem: set(re.findall(r"fastshard\.storage(?:\.| import )(\w+)", path.read_text()))
        for path in Path(fastshard.storage.__file__).parent.glob("*.py")
    }
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)
