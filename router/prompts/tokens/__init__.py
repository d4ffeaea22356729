"""From text to token ids, paying only for what is new."""
