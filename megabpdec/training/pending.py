"""A step's metrics, which a GPU may still be computing when the host moves on."""

import time
from typing import Any

import torch

Metrics = dict[str, float]


class PendingStep:
    """Make one as a step begins. On a GPU the step is timed there, since the host's clock runs ahead."""

    def __init__(self, step: int, device: torch.device, peak_flops: float, ranks: int) -> None:
        self.step, self._device, self._peak_flops, self._ranks = step, device, peak_flops, ranks
        self._began = self._now()

    def launched(self, metrics: dict[str, Any], flops_per_token: float, seconds_waited: float) -> None:
        """Starts copying the tensors among `metrics` to the host, all at once."""
        self._metrics, self._flops_per_token, self._seconds_waited = metrics, flops_per_token, seconds_waited
        self._names = [name for name, value in metrics.items() if torch.is_tensor(value)]
        self._values = torch.stack([metrics[name] for name in self._names]).to("cpu", non_blocking=True)
        self._ended = self._now()

    def read(self) -> Metrics:
        """Waits for this step, and for no later one."""
        if self._device.type == "cuda":
            self._ended.synchronize()
            self.seconds = self._began.elapsed_time(self._ended) / 1e3
        else:
            self.seconds = self._ended - self._began
        tokens_per_s = self._metrics["tokens"] / self.seconds
        rate = self._flops_per_token * tokens_per_s / self._ranks
        return {
            "step": self.step,
            **self._metrics | dict(zip(self._names, self._values.tolist(), strict=True)),
            "tokens_per_s": tokens_per_s,
            "tflops": rate / 1e12,
            "mfu": rate / self._peak_flops,
            "data_wait": min(1, self._seconds_waited / self.seconds),
        }

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
