"""The load client: plays a workload against an OpenAI-style server."""
