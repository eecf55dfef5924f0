"""The checksum, from its description."""

import numpy as np
import pytest
import torch

ON_GPU = torch.cuda.is_available()
TRITON = pytest.param("triton", marks=[pytest.mark.gpu] if ON_GPU else [])


def reference(matrix):
    rows = matrix.cpu().flatten().clone().as_strided((matrix.numel(),), (1,)).view(torch.uint8)
    rows = rows.view(len(matrix), -1)
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 4)).numpy()
    x = np.frombuffer(padded.tobytes(), "<u4").astype(np.uint64)
    keys = (2 * np.arange(len(x), dtype=np.uint64) + 1) * 0x9E3779B1 % 2**32
    x = (x + keys) % 2**32
    x = (x ^ x // 2**16) * 0x7FEB352D % 2**32
    return int(((x ^ x // 2**15) * keys).sum())
