"""Decoding one token at a time on the host, with each control written the obvious way."""

import collections
import dataclasses

import jax
import numpy as np
import scipy.special

from specjax.decode import Sampling
from tests.decode.reference import logits_of, shaped_probabilities

LENGTH = 192


@dataclasses.dataclass
class Decoded:
    token_ids: list
    text: str
    finish_reason: str
    logprobs: list  # each token's whole distribution


@jax.jit
def _noise(sampling, like):
    return sampling.noisy(0 * like, np.arange(LENGTH)[None])[0]


def teacher_forced(model, tokens):
    return np.asarray(logits_of(model, np.int32([tokens + [0] * (LENGTH - len(tokens))])))[0].astype(np.float64)


def decode(model, letters, prompt, params, sample, automaton, guess):
    """None if the controls rule out every token. Token 0 is the EOS. A right `guess` at the output saves passes."""
    stop_tokens = [0] * (not params.ignore_eos) + list(params.stop_token_ids or ())
    output, logprobs, logits = [], [], teacher_forced(model, prompt + guess)
    noise = np.asarray(_noise(Sampling.create(1, temperature=1, seed=params.seed, sample=sample), np.float32([logits])))

    def ended(reason, silent=0, stop=None):
        text = "".join(
            letters[token] for token in output[: len(output) - silent * (not params.include_stop_str_in_output)]
        )
        cut = len(stop) if stop and not params.include_stop_str_in_output else 0
        return Decoded(output, text[: len(text) - cut], reason, logprobs)

    while len(output) < params.max_tokens:
        if output != guess[: len(output)]:
            logits = teacher_forced(model, prompt + output)
        position = len(prompt) + len(output)
        scores = _shaped(logits[position - 1].copy(), prompt, output, params, stop_tokens, automaton)
        if np.isneginf(scores).all():
            return None
        if params.temperature:
            scores = _sampled(scores, output, params)
        output.append(int(np.argmax(scores + noise[position] * (params.temperature > 0))))
        processed = params.logprobs_mode == "processed_logprobs"
        logprobs.append(scipy.special.log_softmax(scores if processed else logits[position - 1]))

        if output[-1] in stop_tokens:
            return ended("stop", silent=1)
        if len(output) > params.min_tokens:
            if found := [len(each) for each in params.stop_token_sequences or () if output[-len(each) :] == each]:
                return ended("stop", silent=max(found))
            text = "".join(letters[token] for token in output)
            if output[-1] and (found := [stop for stop in params.stop_strings if text.endswith(stop)]):
                return ended("stop", stop=max(found, key=len))
    return ended("length")


def _shaped(scores, prompt, output, params, stop_tokens, automaton):
    tokens, size = prompt + output, params.no_repeat_ngram_size
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for token in set(tokens):
        scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in collections.Counter(output).items():
        scores[token] -= params.presence_penalty + count * params.frequency_penalty

    banned = set(range(len(scores))) - set(params.allowed_token_ids or range(len(scores)))
    ngrams = [tokens[start : start + size] for start in range(len(tokens) - size + 1)] if size else []
    for *start, last in [*ngrams, *(word for word in params.bad_words or () if len(word) <= len(tokens))]:
        if not start or tokens[-len(start) :] == start:
            banned.add(last)
    if len(output) < params.min_tokens:
        banned.update(stop_tokens)
    if automaton:
        banned.update(np.flatnonzero(~automaton.allowed(automaton.after(output))).tolist())
    scores[list(banned)] = -np.inf
    return scores


def _sampled(scores, output, params):
    top_p = params.top_p
    for token in output if params.top_p_decay < 1 else ():
        top_p = (
            params.top_p if token == params.top_p_reset_token_id else max(top_p * params.top_p_decay, params.top_p_min)
        )
    odds = shaped_probabilities(scores, params.temperature, params.top_k, top_p)
    return np.where((odds > 0) & (odds >= params.min_p * odds.max()), scores / params.temperature, -np.inf)
