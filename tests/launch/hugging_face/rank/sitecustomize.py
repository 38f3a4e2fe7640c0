"""With this folder on PYTHONPATH, the ranks that launch.sh starts get their stand-ins and an observer."""

import atexit
import os

if "LOCAL_RANK" in os.environ and (framework := os.environ.pop("STAND_INS_FOR", None)):
    import stand_ins

    getattr(stand_ins, f"for_{framework}")()
    from observer import Observer

    atexit.register(Observer().save)
