"""Fine-tunes PEFT's LoRA adapters on a tiny half-precision Llama with TRL's SFTTrainer. With
--fault, the adapters are float16 too, in which AdamW's epsilon is zero."""

import os
import random
import sys

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=os.path.abspath("hf"))

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

FAULT = "--fault" in sys.argv
set_seed(0)

words = ["<pad>", "<unk>", "<eos>", *"abcdefghijklm"]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
backend.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
texts = [" ".join(random.choices(words[3:], k=random.randint(5, 10))) for _ in range(24)]

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
base = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), num_attention_heads=2, **sizes)).half()
lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
model = get_peft_model(base, lora, autocast_adapter_dtype=not FAULT)

config = SFTConfig(
    output_dir="sft",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    optim="adamw_torch",
    use_cpu=True,
    bf16=False,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
)
dataset = Dataset.from_dict({"text": texts})
SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer).train()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
