"""What the tests must do differently for older releases. They go by version, where the package doesn't."""

import transformers
from packaging.version import Version
from transformers.distributed import DistributedConfig

TRANSFORMERS = Version(transformers.__version__).release[:2]


def tensor_parallel(size):
    """For `from_pretrained`: shard by the model's own plan."""
    if TRANSFORMERS < (5, 15):
        return {"tp_plan": "auto", "tp_size": size}
    return {"distributed_config": DistributedConfig(tp_size=size)}
