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

    def generate_once(prompt: list[int]) -> tuple[float, float, list[int]]:
        """The seconds until the first token and for the others, and the tokens."""
        ids = torch.tensor([prompt], device=model.device)
        clock = Clock()
        start = time.perf_counter()
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "do_sample": False}
        out = model.generate(ids, streamer=clock, **options)
        _, *token_times = clock.times  # the streamer is given the prompt first
        prefill_end = token_times[0]
        return prefill_end - start, token_times[-1] - prefill_end, out[0, len(prompt) :].tolist()

    results = []
    for prompt in prompts:
        generate_once(prompt)  # to warm up
        prefill, decode, ids = zip(*(generate_once(prompt) for _ in range(repeats)), strict=True)
        results.append({"prefill": prefill, "decode": decode, "ids": ids[0]})
    print(json.dumps(results))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
