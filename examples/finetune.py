"""Fine-tune a MoE model's 4-bit experts with PEFT and Trainer, save the adapter, load it again and generate."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from dnnl_torch import hf

CONTEXT = 128
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent / "data" / "moby_dick.txt")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, default=Path("adapter"), help="the folder for the adapter")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; expected 1 or more")
    if options.output.is_file():
        parser.error(f"--output is {options.output}; expected a folder")
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"--text is {options.text}; expected a file in UTF-8 ({error})")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(text))
    if len(tokens) < 3 * CONTEXT:
        parser.error(f"--text has {len(tokens)} tokens; expected at least {3 * CONTEXT}")
    passages = [{"input_ids": passage, "labels": passage} for passage in tokens.unfold(0, CONTEXT, CONTEXT)]

    # The only lines that name dnnl_torch. The rest is PEFT and transformers as usual.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model = hf.optimize(hf.quantize(model, "int4"))

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=EXPERTS, task_type="CAUSAL_LM")
    model = get_peft_model(model, config)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        logging_steps=5,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=passages[:-2], eval_dataset=passages[-2:])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()

    if trainer.is_world_process_zero():
        print(f"loss on held-out text: {before:.3f} before, {after:.3f} after")
        model = PeftModel.from_pretrained(model.unload(), options.output)
        prompt = tokenizer("The whale", return_tensors="pt").to(model.device)
        generated = model.generate(**prompt, max_new_tokens=24, do_sample=False)
        print(f"with the adapter in {options.output}: {tokenizer.decode(generated[0])}")
    # Under torchrun, a process that exits straight after a collective can abort in gloo's thread.
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
