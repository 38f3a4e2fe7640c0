"""PyTorch, or an error that says how to install it. The kernels' public modules take torch from here."""

__all__ = ["INSTALL_HINT", "torch"]

INSTALL_HINT = "install the gpu extra: pip install 'meshplan[gpu]'"

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"meshplan's kernels need PyTorch; {INSTALL_HINT}", name="torch") from None
