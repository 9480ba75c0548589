"""The most that a request may bring. docs/faults-and-limits.md states them."""

BODY_BYTES = 256 * 2**20
OBSERVATION_BYTES = 16 * 2**20
NESTING = 32
SEQUENCES_A_GROUP = 4096
SEQUENCES_A_STEP = 2**16
TOKENS_A_SEQUENCE = 2**20
SAMPLES_A_REQUEST = 4096
ITEMS_A_REQUEST = 4096
