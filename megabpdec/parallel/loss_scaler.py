"""Dynamic loss scaling for fp16. The rule and the fields are DeepSpeed's, so a checkpoint suits any ZeRO stage."""

from dataclasses import dataclass

INITIAL_SCALE_POWER = 16
WINDOW = 1000  # steps without an overflow, after which the scale doubles
HYSTERESIS = 2  # overflows that it takes to halve a scale that has just grown


@dataclass
class LossScaler:
    cur_scale: float = 2.0**INITIAL_SCALE_POWER
    cur_iter: float = 0
    last_overflow_iter: float = -1
    cur_hysteresis: float = HYSTERESIS

    def update(self, overflowed: bool) -> None:
        stable = self.cur_iter - self.last_overflow_iter - 1
        if overflowed:
            self.last_overflow_iter = self.cur_iter
            if self.cur_hysteresis > 1:
                self.cur_hysteresis -= 1
            else:
                self.cur_scale = max(self.cur_scale / 2, 1)
        elif stable > 0 and stable % WINDOW == 0:
            self.cur_scale, self.cur_hysteresis = 2 * self.cur_scale, HYSTERESIS
        self.cur_iter += 1
