import torch

from tests.support.processes import preload

if not torch.cuda.is_available():  # importing DeepSpeed starts CUDA, which a forked process then can't use
    preload("tests.lanes.deepspeed.trainers")
