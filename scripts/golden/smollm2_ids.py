"""Write transformers' greedy ids for SmolLM2 to tests/golden/smollm2_greedy.json.

This needs torch, which specjax does not install: run it in an environment that has torch and transformers.
"""

from typing import Any

import torch
import transformers
from common import GOLDEN_ROOT, greedy, write_records

OUT = GOLDEN_ROOT / "smollm2_greedy.json"
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
MAX_NEW_TOKENS = 64

FERRY = (
    "The ferry to Marlow Island leaves the north pier at seven each morning and returns at five. In winter the "
    "crossing takes fifty minutes, because the captain steers around the sandbank instead of over it. Passengers may "
    "bring bicycles and dogs, but cars must be booked a week ahead. The island has one shop, one school and a "
    "lighthouse that has been dark since the new beacon was built on the mainland."
)
COUNCIL = (
    "Last spring the town council voted to replace the ferry with a bridge. The islanders were divided. The shopkeeper "
    "hoped for more customers, the teacher feared that the school would close once children could ride a bus to the "
    "mainland, and the fishermen warned that the pillars would shift the sandbank into their channel. After three "
    "long meetings the council agreed to pay for a study of the tides before any work begins."
)
CODE = '''def mean_price(orders):
    """Return the mean price of the orders that were paid."""
    total = 0
    count = 0
    for order in orders:
        if order["paid"]:
            total += order["price"]
            count += 1
    return total / count
'''

RAW_PROMPTS = (
    "Once upon a",
    "The three main causes of soil erosion are",
    "1, 1, 2, 3, 5, 8, 13,",
    "import os\nimport sys\n\n\ndef walk(folder):\n",
    "Le matin, la boulangère ouvre sa boutique et",
    "東京は日本の首都です。🙂 “Tokyo” means",
    '[{"id": 1, "name": "bolt", "stock": 40}, {"id": 2, "name": "nut", "stock": 75}, {"id": 3,',
    f"{CODE}\n\ndef mean_weight(orders):\n",
    f"{FERRY}\n\nOnce more, word for word:\n\nThe ferry to Marlow Island",
    f"{FERRY} {COUNCIL} The study found that",
)
CHAT_PROMPTS = (
    "What is the capital of Italy?",
    "Say hello.",
    "Explain why the sky is blue to a curious ten-year-old.",
    "Write a poem of four verses about a night train.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A tank holds 240 litres. One pipe fills it at 12 litres a minute while a crack leaks 4 litres a minute. "
    "How long does it take to fill from empty? Work it out step by step.",
    "Plan a weekend of hiking for two beginners, with a packing list.",
    f"Rename the variable total to amount, and give back the whole function.\n\n{CODE}",
    f"Copy this text exactly, but change seven to eight.\n\n{FERRY}",
    f"{FERRY}\n\n{COUNCIL}\n\nList what each islander hopes or fears, and say in detail who has the best case.",
)


def records(name: str) -> list[dict[str, Any]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [(text, False, tokenizer.encode(text)) for text in RAW_PROMPTS]
    for text in CHAT_PROMPTS:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        prompts.append((text, True, chat["input_ids"]))
    return [
        {"model": name, "prompt": text, "chat": is_chat, "prompt_token_ids": ids, **greedy(model, ids, MAX_NEW_TOKENS)}
        for text, is_chat, ids in prompts
    ]


if __name__ == "__main__":
    every = [record for name in MODELS for record in records(name)]
    write_records(OUT, {"max_new_tokens": MAX_NEW_TOKENS}, records=every)
