"""Image input: discovery, decoding, batching, the image cache and the directory watcher."""
