"""How many schemas from some folders compile, how soon, and whether what they allow is valid.

    python -m tests.grammar.schema_coverage TOKENIZER FOLDER... [--each 200] [--seed 7] [--walks 5]

Times are CPU time, from a schema to its automaton. Texts are random walks, checked by jsonschema with the formats that
its optional packages let it check.
"""

import argparse
import collections
import gc
import json
import random
import time
from decimal import Decimal
from pathlib import Path

import jsonschema
import numpy as np
from transformers import AutoTokenizer

from specjax.errors import RequestError
from tests.grammar_walks import compile_with, walks


def first_error(schema, text):
    """Fractions are read as decimals. As floats, 0.07 is not a multiple of 0.01."""
    schema = json.loads(json.dumps(schema), parse_float=Decimal)
    dialect = jsonschema.validators.validator_for(schema)
    errors = dialect(schema, format_checker=dialect.FORMAT_CHECKER).iter_errors(json.loads(text, parse_float=Decimal))
    return next(errors, None)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tokenizer")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--each", type=int, default=200)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--walks", type=int, default=5)
    options = parser.parse_args()
    loaded = AutoTokenizer.from_pretrained(options.tokenizer)
    tokenizer, eos = loaded.backend_tokenizer, loaded.eos_token_id
    compiled = compile_with(tokenizer, len(loaded), [eos])
    rng = random.Random(options.seed)
    files = [sorted(folder.glob("*.json")) for folder in options.folders]
    paths = [path for each in files for path in rng.sample(each, min(options.each, len(each)))]

    seconds, counts = [], collections.Counter()
    gc.freeze()
    gc.disable()  # as in the process that compiles grammars
    for path in paths:
        schema = json.loads(path.read_text())
        gc.collect()
        began = time.process_time()
        try:
            automaton = compiled("json_schema", schema)
        except RequestError as error:
            print(f"{path}: {error}")
            continue
        finally:
            seconds.append(time.process_time() - began)
        counts.update(["accepted", *(["with a warning"] if automaton.warnings else [])])
        for text in walks(automaton, tokenizer, options.walks, eos) if options.walks else ():
            error = first_error(schema, text)
            counts["invalid texts" if error else "valid texts"] += 1
            if error:
                print(f"{path}: INVALID at {error.json_path}: {error.message:.200}")
    print(f"{len(paths)} schemas: {dict(counts)}")
    print("ms at 50%, 90%, 99% and most:", (1000 * np.percentile(seconds, [50, 90, 99, 100])).round())


if __name__ == "__main__":
    main()
