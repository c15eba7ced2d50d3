"""The folder that `safetrain run --patch` puts on the script's path, for its `sitecustomize`."""
