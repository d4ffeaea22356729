"""Starting vLLM: its command line, its devices, and keeping it running."""
