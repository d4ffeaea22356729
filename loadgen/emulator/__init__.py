"""Serves the engine model over HTTP and ZMQ as vLLM does, with switches for faults."""
