"""OpenTelemetry spans. The SDK is imported only when they are turned on."""
