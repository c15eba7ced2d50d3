"""Python imports this as it starts, so the script itself is run by plain `python`, with its own traceback."""

import importlib

if __name__ == "sitecustomize":
    importlib.import_module("safetrain.patching.child").start()
