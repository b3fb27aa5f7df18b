"""Fine-tune a chat model with TRL's SFTTrainer, with each conversation split over all the ranks.

torchrun --standalone --nproc-per-node 2 examples/finetune_sft.py
python examples/finetune_sft.py  # one process logs the same losses
"""

import argparse

import torch
from datasets import Dataset, load_dataset
from trl import SFTConfig, SFTTrainer

import cp_kernels


def sums() -> Dataset:
    """A few conversations, so that the example needs no data."""
    rows = [
        [
            {"role": "user", "content": f"Add up the numbers from 1 to {n}."},
            {"role": "assistant", "content": f"{' + '.join(map(str, range(1, n + 1)))} = {n * (n + 1) // 2}"},
        ]
        for n in range(3, 19)
    ]
    return Dataset.from_dict({"messages": rows})


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--data", help='a JSON Lines file whose rows have "messages"; default: a few sums')
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--output", default="smollm2-sft", help="the folder for the tuned model")
    options = parser.parse_args(arguments)

    on_gpu = torch.cuda.is_available()
    config = SFTConfig(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        max_length=None,
        padding_free=True,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not on_gpu,
        bf16=on_gpu,
        model_init_kwargs={"dtype": torch.float32},
    )
    data = sums() if options.data is None else load_dataset("json", data_files=options.data, split="train")
    trainer = SFTTrainer(options.model, args=config, train_dataset=data)
    cp_kernels.parallelize(trainer)
    trainer.train()
    trainer.save_model()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    main()
