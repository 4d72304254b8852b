"""Write transformers' greedy ids for a real mixture of experts to tests/golden/granitemoe_greedy.json.

Needs torch and transformers.
"""

from typing import Any

import torch
import transformers
from common import GOLDEN_ROOT, greedy, write_records
from smollm2_ids import CODE

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_NEW_TOKENS = 32
PROMPTS = (
    "The three main causes of soil erosion are",
    "Le matin, la boulangère ouvre sa boutique et",
    '[{"id": 1, "name": "bolt", "stock": 40}, {"id": 2, "name": "nut", "stock": 75}, {"id": 3,',
    f"{CODE}\n\ndef mean_weight(orders):\n",
)

if __name__ == "__main__":
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = {text: tokenizer.encode(text) for text in PROMPTS}
    records = [
        {"prompt": text, "prompt_token_ids": ids, **greedy(model, ids, MAX_NEW_TOKENS)} for text, ids in prompts.items()
    ]
    header = {"model": MODEL, "max_new_tokens": MAX_NEW_TOKENS}
    write_records(GOLDEN_ROOT / "granitemoe_greedy.json", header, records=records)
