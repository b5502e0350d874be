"""With this folder on the path, `import torch_npu` adds the simulated device to torch, as the real package does."""

import sys

from tests.device import hccl, runtime

hccl.register()
sys.modules[__name__] = runtime.register()
