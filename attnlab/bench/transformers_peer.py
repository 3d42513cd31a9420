"""A script for another Python, which has torch and transformers: times their generation. attnlab never imports it."""

import json
import sys
import time
from typing import Any

import torch
import transformers


class Clock(transformers.generation.BaseStreamer):
    """Notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back."""


def main(folder: str, dtype: str, tokens: int, repeats: int, prompts: list[list[int]]) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    model.generation_config.eos_token_id = None

    def once(prompt: list[int]) -> tuple[float, float, list[int]]:
        ids, clock, start = torch.tensor([prompt], device=model.device), Clock(), time.perf_counter()
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "do_sample": False}
        out = model.generate(ids, streamer=clock, **options)
        return clock.times[1] - start, clock.times[-1] - clock.times[1], out[0, len(prompt) :].tolist()

    results = []
    for prompt in prompts:
        once(prompt)
        prefill, decode, ids = zip(*(once(prompt) for _ in range(repeats)), strict=True)
        results.append({"prefill": prefill, "decode": decode, "ids": ids[0]})
    print(json.dumps(results))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
