"""Where the user's own log and cache lie."""

import os
from pathlib import Path


def default_log() -> Path:
    if home := os.environ.get("TILEWRIGHT_HOME"):
        return Path(home) / "tuning.db"
    import platformdirs

    return platformdirs.user_data_path("tilewright") / "tuning.db"


def cache_folder() -> Path:
    if home := os.environ.get("TILEWRIGHT_HOME"):
        return Path(home) / "cache"
    import platformdirs

    return platformdirs.user_cache_path("tilewright")
