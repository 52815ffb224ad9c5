"""Python runs this as it starts, where `python -m tools.stand_in` has put it on the path."""

import os
import traceback

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    try:
        import _stand_in_device  # noqa: F401  Before PyTorch, which looks for CUDA only once.

        from tools.stand_in import KERNELS_VARIABLE, device, kernels

        device.install()
        kernels.install(os.environ[KERNELS_VARIABLE])
    except Exception:  # Python would go on without the device, and GPU tests would be skipped.
        traceback.print_exc()
        os._exit(1)
