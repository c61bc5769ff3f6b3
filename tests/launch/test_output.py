import sys

from commbench.launch.output import TAIL_BYTES
from commbench.launch.process import Child


def test_only_the_end_of_a_childs_output_is_kept():
    code = "import os, stat; print('x' * 10**7, stat.S_ISREG(os.fstat(1).st_mode))"
    child = Child.start([sys.executable, "-c", code], {}, verbose=False)
    assert child.process.wait(60) == 0
    assert child.output_tail() == "x" * (TAIL_BYTES - 7) + " False"
    child.close()
