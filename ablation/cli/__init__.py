"""The `ablate` command: the only code that knows Hydra."""

import os

# TRL would report each trainer that it builds. The hub's library reads this as it loads, and jobs inherit it.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
