import torch
import triton

from benchmarks.kernel_report import timed_table
from megabpdec_kernels.attention.check import Visibility, make_case
from megabpdec_kernels.attention.fused.launch import INTERPRETED
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling


def test_tuning_names_the_fastest_tiles_that_fit():
    slow, fast, too_large = Tiles(16, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(512, 512, 4, 9)

    def timer(call):
        if call.args == (too_large,):
            raise triton.OutOfResources(2, 1, "shared memory")
        call()
        return 1.0 if call.args == (fast,) else 2.0

    device = torch.device("cpu" if INTERPRETED else "cuda")
    case = make_case([Visibility(3, [2, 3])], 16, torch.float16, device, dropout=0.1, heads=1)
    _, _, *rows = timed_table(case, [slow, too_large, fast], timer)
    for name, row in zip(Tiling._fields, rows, strict=True):
        assert row.startswith(f"| `{name}` |")
        assert row.endswith(f"| 2.000 | {fast} | 1.000 |")
