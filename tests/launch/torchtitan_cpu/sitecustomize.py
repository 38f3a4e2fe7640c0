"""With this folder on PYTHONPATH, the ranks that torchrun starts get the stand-ins. torchrun itself needs none."""

import os

if "RANK" in os.environ:
    import stand_ins

    stand_ins.install()
