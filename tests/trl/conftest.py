import os

import common

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

own = common.own
