"""HTTP/1.1 on bare transports and llhttp, at a fraction of a framework's cost per request and chunk."""
