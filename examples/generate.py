"""A real MoE model answers a prompt, first as transformers loads it and then after `hf.optimize`."""

import argparse
import contextlib
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

import dnnl_torch as dt
import dnnl_torch.hf
from dnnl_torch.formats.schemes import SCHEMES


class Stopwatch(BaseStreamer):
    """Notes when the prompt goes in, and when each token comes out."""

    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def answer(label, model, tokenizer, inputs, tokens):
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # Loads the weights and compiles the kernels.
    watch, length = Stopwatch(), inputs.input_ids.shape[1]
    output = model.generate(**inputs, min_new_tokens=2, max_new_tokens=tokens, do_sample=False, streamer=watch)
    start, first, *later = watch.times
    reading, writing = length / (first - start), len(later) / (later[-1] - first)
    print(f"\n{label}: {reading:.1f} tokens/s for the prompt of {length}, {writing:.1f} tokens/s generating")
    print(tokenizer.decode(output[0, length:], skip_special_tokens=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain what a Mixture-of-Experts model is, in two sentences.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--quantize", type=str.lower, choices=SCHEMES, help="quantize the experts for our run")
    parser.add_argument("--dense", type=str.lower, choices=SCHEMES, help="quantize the other linear layers too")
    parser.add_argument("--override", action="store_true", help="also run nn.Linear on our kernels")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error(f"--tokens is {options.tokens}; expected 2 or more")
    if options.dense and not options.quantize:
        parser.error("--dense needs --quantize")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    if options.quantize and not options.dense and not any(hasattr(module, "has_gate") for module in model.modules()):
        parser.error(f"{options.model} has no experts to quantize")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt").to(device)
    answer("transformers", model, tokenizer, inputs, options.tokens)

    dnnl_torch.hf.optimize(model)
    if options.quantize:
        dnnl_torch.hf.quantize(model, options.quantize, dense=options.dense)
    with dt.override() if options.override else contextlib.nullcontext():
        answer(f"dnnl_torch, {options.quantize or 'bfloat16'}", model, tokenizer, inputs, options.tokens)


if __name__ == "__main__":
    main()
