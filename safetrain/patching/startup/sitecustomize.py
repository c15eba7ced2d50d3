"""Python imports this as it starts, so the script itself is run by plain `python`, with its own traceback."""

import importlib
import os
import sys

if __name__ == "sitecustomize":
    try:
        importlib.import_module("safetrain.patching.child").start()
    except Exception as error:  # Python would go on, and run the script with no cure and no checkpoint
        print(f"safetrain: the patch couldn't start, so the script isn't run: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)
