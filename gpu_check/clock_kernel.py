"""A Triton matrix product in which each program reads its SM's cycle counter and the time."""

from typing import Any

import triton
import triton.language as tl

SIZE = 8192
TILE = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 64}
WARPS, STAGES = 8, 3  # This takes 144 KB of shared memory, so an SM runs one program at a time.
# Either makes a launch last many milliseconds, since the time ticks by up to a microsecond.
_TENSOR_STEPS, _PLAIN_STEPS = 50_000, 4_000_000


@triton.jit
def read_counters():
    """Neither read is pure, so the compiler may not merge or drop them."""
    cycles = tl.inline_asm_elementwise(
        "mov.u64 $0, %clock64;", "=l", [], dtype=tl.int64, is_pure=False, pack=1
    )
    nanoseconds = tl.inline_asm_elementwise(
        "mov.u64 $0, %globaltimer;", "=l", [], dtype=tl.int64, is_pure=False, pack=1
    )
    return cycles, nanoseconds


@triton.jit
def timed_product(
    left,
    right,
    sums,
    counters,
    steps,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USES_TENSOR_CORES: tl.constexpr,
):
    """Goes round one tile's operands for `steps` steps, and writes the cycles and nanoseconds."""
    program = tl.program_id(0)
    rows = program % 16 * ROWS + tl.arange(0, ROWS)
    columns = program // 16 % (SIZE // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    first_cycle, first_nanosecond = read_counters()
    for step in range(steps):
        if USES_TENSOR_CORES:
            depths = step % (SIZE // DEPTH) * DEPTH + tl.arange(0, DEPTH)
            left_tile = tl.load(left + rows[:, None] * SIZE + depths[None, :])
            right_tile = tl.load(right + columns[None, :] * SIZE + depths[:, None])
            total = tl.dot(left_tile, right_tile, total)
        else:
            total = total * 0.999 + 1.0
    last_cycle, last_nanosecond = read_counters()
    tl.store(sums + program, tl.sum(total))  # The loop would be dropped if nothing used it.
    tl.store(counters + 2 * program, last_cycle - first_cycle)
    tl.store(counters + 2 * program + 1, last_nanosecond - first_nanosecond)


class TimedProduct:
    """The operands are random, since zeros draw too little power to pull the clock down."""

    def __init__(self, torch: Any, device: str) -> None:
        self._torch = torch
        self._operands = torch.randn(2, SIZE, SIZE, device=device, dtype=torch.float16)

    def __call__(self, programs: int, uses_tensor_cores: bool) -> tuple[float, float, float]:
        """Runs once, and returns the cycles, seconds and FLOPs, summed over the programs."""
        torch, (left, right) = self._torch, self._operands
        steps = _TENSOR_STEPS if uses_tensor_cores else _PLAIN_STEPS
        sums = torch.empty(programs, device=left.device)
        counters = torch.zeros(programs, 2, device=left.device, dtype=torch.int64)
        timed_product[(programs,)](
            *(left, right, sums, counters, steps),
            **{"SIZE": SIZE, **TILE, "USES_TENSOR_CORES": uses_tensor_cores},
            num_warps=WARPS,
            num_stages=STAGES,
        )
        cycles, nanoseconds = counters.sum(0).tolist()
        step_flops = 2 * TILE["ROWS"] * TILE["COLUMNS"] * TILE["DEPTH"] * uses_tensor_cores
        return cycles, nanoseconds / 1e9, programs * steps * step_flops
