import subprocess
import sys


def test_listing_the_built_ins_loads_neither_torch_nor_numpy():
    program = (
        "import sys, pipetrain.builtin.core, pipetrain.builtin.vision;"
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
