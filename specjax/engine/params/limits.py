"""The most that one request may ask for. The device keeps room for these, so that no request ever compiles."""

MAX_NUM_SEQS = 4096  # an engine's, and not a request's
MAX_SAMPLES = 128
MAX_BEAM_WIDTH = 256  # on a GPU, the cost of choosing beams grows with the square of their number
MAX_DRAFTS = 255
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_NGRAM_SIZE = 32
MAX_BAD_WORDS = 256  # a word that is given as text takes two, for its forms with and without a space before it
MAX_STOPS = 32  # each of: strings, token ids, token sequences
MAX_STOP_CHARACTERS = 256
MAX_SEQUENCE_TOKENS = 16  # in a bad word or a stop sequence
MAX_PROCESSOR_ARGS = 8
MEDIA_PER_PROMPT = 16  # of each kind, by default
MAX_MEDIA_PER_PROMPT = 256
MAX_TAG_CHARACTERS = 64  # in reasoning_start or reasoning_end
MAX_PREFIX_CHARACTERS = 100_000
