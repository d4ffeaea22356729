"""Chat templates: rendered in full on every request, exactly as vLLM does, but compiled to be cheap."""
