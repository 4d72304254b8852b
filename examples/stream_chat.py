"""Stream a reply, then say how much of it the drafter wrote."""

from specjax import LLM, SamplingParams

# An adaptive engine would decode so short a job plainly, as drafts could not earn back their compile.
llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", drafter="ngram", adaptive=False)
prompt = llm.apply_chat_template([{"role": "user", "content": "Fix the spelling: The qick brown fox jumps over it."}])

for delta in llm.stream(prompt, SamplingParams(temperature=0, max_tokens=64)):
    print(delta.text, end="", flush=True)
    if result := delta.result:
        print(f"\n{result.stats.accepted} of {len(result.token_ids)} tokens were accepted drafts")
