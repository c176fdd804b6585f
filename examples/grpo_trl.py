"""TRL's GRPO with LoRA on SmolLM2-135M: teach it to continue a sentence with a number. Baton makes the samples.

export BATON_CLUSTER_KEY=$(openssl rand -hex 16)
baton serve HuggingFaceTB/SmolLM2-135M-Instruct &
python examples/grpo_trl.py        # needs trl and peft, and no vLLM
"""

import argparse
import re
import tempfile

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from baton.rollouts.trl import rollout_func

OPENINGS = [
    f"{who} {verb}"
    for who in ("She", "We", "They", "The farmer", "My friend", "Tom")
    for verb in ("bought", "found", "has got", "counted", "sold", "needs")
]
NUMBER = re.compile(r"\s*(\d|(one|two|three|four|five|six|seven|eight|nine|ten)\b)")


def starts_with_a_number(completions, **_):
    return [float(bool(NUMBER.match(text))) for text in completions]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=2,
            learning_rate=2e-3,
            lr_scheduler_type="constant",
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            arguments.model,
            starts_with_a_number,
            config,
            Dataset.from_dict({"prompt": OPENINGS}),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
            rollout_func=rollout_func(arguments.server),
        )
        trainer.train()
    for entry in trainer.state.log_history[:-1]:
        print(f"step {entry['step']:2}  reward {entry['reward']:.2f}  {'█' * round(32 * entry['reward'])}")


if __name__ == "__main__":
    main()
