import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
