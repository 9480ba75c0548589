import os

# Only scripts/test_newest.sh sets it, to the name of the part whose environment runs the tests.
collect_ignore_glob = [] if "GRPO_TEST_NEWEST" in os.environ else ["test_*.py"]
